"""The route of whole pipelines. A request is held to the limits and to its model's card here, before it queues."""

import base64
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from meta_backend.integrations.image_request import ImageRequest
from meta_backend.io.outputs.model_card import PipelineCard
from meta_backend.service import arrays, schemas
from meta_backend.service.config import Limits
from meta_backend.service.events import EVENTS, event
from meta_backend.service.gateway import TheGateway, aside
from meta_backend.service.image_job import ImageJob, Pictures
from meta_backend.service.image_size import check_size, parse_size
from meta_backend.service.refusal import InvalidField, Refusal, checking, invalid
from meta_backend.service.served import ServedModel

_BYTES_PER_PIXEL = 12  # the file, its base64 and the answer's copy of that, if nothing compresses
_LARGE_ANSWER = 1 << 20

router = APIRouter(responses=schemas.ERRORS)


@router.post(
    "/v1/images/generations",
    response_model=schemas.Images,
    responses=schemas.answers("The pictures, as JSON, or with `stream` as events", EVENTS),
)
async def generate_images(body: schemas.ImagesRequest, request: Request, gateway: TheGateway) -> Response:
    """Text to pictures, as OpenAI's route."""
    model, limits = gateway.choose(request, body.model, "pipeline"), gateway.limits
    card = _card(model)
    _check_options(body)
    _check_prompts(body, card, limits)
    width, height = _checked_size(body.size, card, limits)
    steps = body.steps or card.steps
    if steps > limits.image_steps:
        raise invalid("steps", f"steps is {steps}, and the limit is {limits.image_steps}; ask for fewer")
    most = min(limits.image_count, limits.result_bytes // (width * height * _BYTES_PER_PIXEL))
    if body.n > most:
        raise invalid("n", f"n is {body.n}, and the limit at this size is {most}; send several requests")
    request.state.reservation.grow(body.n * width * height * _BYTES_PER_PIXEL)

    settings = ImageRequest(
        prompt=body.prompt if card.takes_prompt else None,
        negative_prompt=body.negative_prompt or None,  # forms send an empty one for none
        width=width,
        height=height,
        steps=steps,
        guidance=body.guidance,
        seed=body.seed,
        count=body.n,
    )
    try:
        pictures = await model.generate(ImageJob(settings, body.output_format, body.output_compression))
    except InvalidField as error:
        raise Refusal(422, str(error), param=error.field, code="invalid_value") from None

    facts = {
        "model": model.name,
        "size": f"{width}x{height}",
        "output_format": body.output_format,
        "background": "opaque",
        "steps": steps,
        "warnings": pictures.warnings,
    }
    answer = await aside(sum(map(len, pictures.files)) > _LARGE_ANSWER, _answer, body, pictures, facts)
    answer.headers.update(body.ignored_fields_header())
    return answer


def _card(model: ServedModel) -> PipelineCard:
    assert model.introduction and isinstance(model.introduction.card, PipelineCard)
    return model.introduction.card


def _check_options(body: schemas.ImagesRequest) -> None:
    for name in body.model_extra or ():
        if advice := schemas.REFUSED_IMAGE_FIELDS.get(name):
            raise invalid(name, f"{name} is not supported; {advice}", "unknown_parameter")
    if body.output_format == "png" and body.output_compression != 100:
        raise invalid(
            "output_compression", "a png loses nothing; leave output_compression out, or ask for jpeg or webp"
        )


def _check_prompts(body: schemas.ImagesRequest, card: PipelineCard, limits: Limits) -> None:
    most = limits.image_prompt_characters
    for field, text in (("prompt", body.prompt), ("negative_prompt", body.negative_prompt or "")):
        if len(text) > most:
            message = f"{field} has {len(text)} characters, and the limit is {most}; shorten it"
            raise invalid(field, message, "string_above_max_length")
        if text.strip() and not card.takes_prompt:
            raise invalid(field, f"{card.architecture} reads no text; leave {field} empty")
        with checking(field):
            ImageRequest(**{field: text})  # type: ignore[arg-type]  # it refuses broken Unicode
    if card.takes_prompt and not body.prompt.strip():
        raise invalid("prompt", "the prompt is empty; describe the picture")


def _checked_size(size: str, card: PipelineCard, limits: Limits) -> tuple[int, int]:
    if size == "auto":
        return card.width, card.height
    with checking("size"):
        width, height = parse_size(size)
        check_size(width, height, limits.image_pixels, limits.image_side)
    multiple = card.size_multiple
    if multiple is None and (width, height) != (card.width, card.height):
        raise invalid("size", f"the size is {size}, but {card.architecture} makes only {card.width}x{card.height}")
    if multiple and (width % multiple or height % multiple):
        raise invalid("size", f"the size is {size}, but {card.architecture} needs multiples of {multiple}")
    return width, height


def _answer(body: schemas.ImagesRequest, pictures: Pictures, facts: dict[str, Any]) -> Response:
    now = int(time.time())
    data = [
        {"b64_json": base64.b64encode(file).decode(), "seed": pictures.seed + index}
        for index, file in enumerate(pictures.files)
    ]
    if not body.stream:
        return arrays.json_response({"created": now, **facts, "data": data})

    # OpenAI's event must count some tokens, so it counts characters, as that of speech does.
    tokens = len(body.prompt)
    details = {"text_tokens": tokens, "image_tokens": 0}
    usage = {"input_tokens": tokens, "input_tokens_details": details, "output_tokens": 0, "total_tokens": tokens}
    shared = {"type": "image_generation.completed", "created_at": now, "quality": "auto", "usage": usage, **facts}
    return Response(b"".join(event(**shared, **image) for image in data), media_type=EVENTS)
