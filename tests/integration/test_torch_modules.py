"""`compile_torch` on small modules: what users call it with, and what it does with what it lacks."""

import copy
import dataclasses
import pickle
import threading
import warnings
from collections import namedtuple

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch_checks import Function, assert_alike, check, runs_wholly_on_devices

import meta_backend as mb

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def mesh(meshes):
    return meshes(2)


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width)).eval()


def test_nested_arguments_and_results_keep_their_kinds(mesh):
    @dataclasses.dataclass
    class Output:
        states: torch.Tensor
        rest: dict

    def forward(self, pair, *extra, options, scale=1.0):
        states = self.mlp(pair.first + extra[0]) * scale + options["terms"][1]
        rest = {"ids": states.argmax(-1), "mask": states > 0, "given": pair.second, "none": None, "size": states.shape}
        return Output(states, rest), [options["name"], torch.arange(3)]

    module, x = Function(forward, mlp=mlp()), torch.randn(3, 32)
    fast = mesh.compile_torch(module, "tensor")
    assert isinstance(fast, nn.Module) and not list(fast.parameters())
    for scale in (2.0, 3.0):
        check(fast, module, Pair(x, torch.arange(4)), x, options={"terms": [x, x + 1], "name": "fox"}, scale=scale)


def test_a_result_that_the_caller_changes_does_not_reach_the_next_call(mesh):
    fast = mesh.compile_torch(Function(lambda self, x: (x + 1, torch.zeros(2))))
    first = fast(torch.zeros(2))
    second = [each.add_(5) for each in fast(torch.ones(2))]
    assert [each.tolist() for each in (*first, *second, fast(torch.ones(2))[1])] == [
        [1, 1],
        [0, 0],
        [7, 7],
        [5, 5],
        [0, 0],
    ]


def test_a_cache_of_keys_grows_in_place(mesh):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50, **sizes)).eval()
    fast, ids = mesh.compile_torch(module, "tensor"), torch.randint(50, (1, 6))
    cache = fast(ids[:, :5]).past_key_values
    step = fast(ids[:, 5:], past_key_values=cache)
    assert step.past_key_values is cache and cache.get_seq_length() == 6
    assert_alike(step.logits, module(ids).logits[:, 5:].detach())
    assert fast.config is module.config
    with pytest.raises(AttributeError, match="only forward is compiled, so generate"):
        fast.generate(ids)


def test_in_place_ops_and_views(mesh):
    def forward(self, x, total):
        y = self.mlp(x)
        y.view(3, 2, 16)[:, 0].mul_(2)
        y.t()[1::4] = 7
        y[y > 0.5] = -1
        out = y.new_zeros(5, 32)
        out[1:4].copy_(y.relu_())
        total += y.sum(0)
        return out

    module, x = Function(forward, mlp=mlp()), torch.randn(3, 32)
    fast, ours, theirs = mesh.compile_torch(module, "tensor"), torch.ones(32), torch.ones(32)
    with torch.no_grad():
        assert_alike((fast(x, ours), ours), (module(x, theirs), theirs))
    assert runs_wholly_on_devices(fast)


def test_an_op_in_place_is_seen_through_whatever_shares_its_memory(mesh):
    def forward(self, x):
        y = self.mlp(x)
        functional.dropout(y, training=False).relu_()
        z = self.mlp(y)
        z.float().add_(1)
        return y, z, self.mlp(z).relu_()

    module = Function(forward, mlp=mlp())
    check(mesh.compile_torch(module), module, torch.randn(3, 32))


def test_complex_rope_from_a_float64_table_of_large_positions(mesh):
    def forward(self, x, positions):
        angles = torch.outer(positions.double(), 1e4 ** -torch.linspace(0, 1, 16, dtype=torch.float64))
        turns = torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(self.mlp(x).unflatten(-1, (16, 2)))
        return torch.view_as_real(pairs * turns.to(torch.complex64)).flatten(-2)

    module = Function(forward, mlp=mlp())
    fast = mesh.compile_torch(module, "tensor")
    check(fast, module, torch.randn(4, 32), torch.tensor([0, 77, 1_000_003, 90_000_001]))
    assert runs_wholly_on_devices(fast) and "prepares the inputs in 64 bits" in str(fast.explain())


def test_a_hash_of_ids_keeps_its_64_bits(mesh):
    module = Function(lambda self, ids: self.table((ids * 1_000_003 + 7) % 11), table=nn.Embedding(11, 4))
    check(mesh.compile_torch(module), module, torch.tensor([5, 49_000, 31_337]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_module_is_computed_in_float32(mesh, dtype):
    module, x = mlp().to(dtype), torch.randn(3, 32).to(dtype)
    expected = copy.deepcopy(module).float()(x.float()).detach().to(dtype)
    assert_alike(mesh.compile_torch(module, "tensor", precision="exact")(x), expected)


def test_a_cast_to_16_bits_rounds_in_a_float32_module(mesh):
    module = Function(lambda self, x: x - x.bfloat16().float())
    check(mesh.compile_torch(module), module, torch.randn(9))


def test_a_float64_module_warns_of_its_precision(mesh):
    module = mlp().double()
    with pytest.warns(UserWarning, match="compute in float32 where Sequential has float64"):
        check(mesh.compile_torch(module), module, torch.randn(3, 32, dtype=torch.float64))


def sorted_between(self, x):
    for _ in range(2):
        x = x + self.mlp(x).sort(-1).values
    return self.mlp(x)


@pytest.mark.parametrize("policy", ["tensor", "batch", "layers"])
def test_an_op_that_we_lack_runs_in_pytorch_with_one_warning(mesh, policy):
    module = Function(sorted_between, mlp=mlp())
    fast = mesh.compile_torch(module, policy)
    with pytest.warns(UserWarning, match=r"aten.sort.*\n.*test_torch_modules.py:\d+") as caught:
        for rows in (3, 5):
            check(fast, module, torch.randn(rows, 32))
    assert [each.filename.endswith("torch_checks.py") for each in caught] == [True]
    assert "Left in PyTorch: 2 x aten.sort" in str(fast.explain()) and "3 graphs" in str(fast.explain())


def test_sizes_that_depend_on_data_stay_in_pytorch(mesh):
    module = Function(lambda self, x: self.mlp(x * (y := self.mlp(x))[y > 0].square().mean()), mlp=mlp())
    fast = mesh.compile_torch(module)
    with pytest.warns(UserWarning, match="aten.index.Tensor with a mask") as caught:
        for _ in range(2):
            check(fast, module, torch.randn(3, 32))
    assert len(caught) == 1


def test_random_numbers_are_drawn_as_in_pytorch(mesh):
    module = Function(lambda self, x: self.mlp(x + torch.randn(32)) + torch.rand_like(x), mlp=mlp())
    fast, x = mesh.compile_torch(module), torch.randn(3, 32)
    with pytest.warns(UserWarning, match="aten.rand"):
        first = fast(x)
    torch.manual_seed(1)
    second = fast(x)
    torch.manual_seed(1)
    assert_alike(second, module(x).detach())
    assert not torch.allclose(first, second)


def test_a_module_that_is_all_in_pytorch_can_be_explained(mesh):
    fast = mesh.compile_torch(Function(lambda self, x: x.sort()))
    with pytest.warns(UserWarning, match="aten.sort"):
        assert fast(torch.tensor([2.0, 1.0])).indices.tolist() == [1, 0]
    assert "aten.sort" in str(fast.explain())


def branching(self, x):
    return self.mlp(x) if x.sum() > 0 else -x


def test_control_flow_on_data_is_refused_at_its_line(mesh, capfd):
    with pytest.raises(mb.InputError, match=r"depends on a tensor's data(?s:.*)if x.sum\(\) > 0"):
        mesh.compile_torch(Function(branching, mlp=mlp()))(torch.ones(32))
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "layer", [nn.Dropout(), nn.Dropout1d(), nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True)]
)
def test_training_is_refused_until_eval(mesh, layer):
    fast, x = mesh.compile_torch(layer), torch.randn(2, 4, 8)
    with pytest.raises(mb.InputError, match=r"eval\(\) first"):
        fast(x)
    check(fast.eval(), layer, x)


def test_training_mode_that_changes_nothing_is_fine_but_gradients_are_not(mesh):
    module, x = mlp().train(), torch.randn(3, 32, requires_grad=True)
    fast = mesh.compile_torch(module)
    check(fast, module, x)
    with torch.inference_mode():
        check(fast, module, torch.randn(5, 32))
    with pytest.raises(mb.InputError, match="requires gradients"):
        fast(x)


def test_a_module_that_was_made_in_inference_mode(mesh):
    with torch.inference_mode():
        module = nn.Sequential(nn.Linear(4, 4), nn.Mish(inplace=True), nn.LayerNorm(4))
    check(mesh.compile_torch(module), module, torch.randn(3, 4))


def test_pytorchs_own_transformer_with_a_causal_mask(mesh):
    module, mask = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval(), torch.full((4, 4), -torch.inf).triu(1)
    check(mesh.compile_torch(module, "tensor"), module, torch.randn(2, 5, 8), torch.randn(2, 4, 8), tgt_mask=mask)


def test_mistakes_are_named(mesh):
    with pytest.raises(mb.InputError, match="lazy layers"):
        mesh.compile_torch(nn.LazyLinear(3))
    with pytest.raises(mb.InputError, match="TorchScript"):
        mesh.compile_torch(torch.jit.script(mlp()))
    fast = mesh.compile_torch(nn.Embedding(5, 4))
    for arguments, message in [
        ((torch.tensor([5]),), "input holds 5, but the table only has rows 0 to 4"),
        ((torch.tensor([2**40]),), "too large"),
        ((torch.ones(2, dtype=torch.int64, device="meta"),), "meta device"),
        ((), "missing a required argument: 'input'"),
        ((threading.Lock(),), "neither a tensor nor plain data"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            fast(*arguments)
    with pytest.raises(mb.InputError, match=r"cannot be captured with these arguments.*reduction dim"):
        mesh.compile_torch(mlp())(torch.ones(3, 31))
    with pytest.raises(mb.InputError, match=r"takes a torch\.nn\.Module, not builtin"):
        mesh.compile_torch(torch.relu)
    with pytest.raises(mb.InputError, match="quantize is 'int8'"):
        mesh.compile_torch(mlp(), quantize="int8")
    with pytest.raises(mb.PolicyError, match=r"the nearest name is '0\.weight'"):
        mesh.compile_torch(mlp(), {"0.wieght": mb.split(0)})
    with pytest.raises(mb.MetaBackendError):
        pickle.dumps(fast)


def test_policies_use_the_modules_names(mesh):
    module, x = mlp(), torch.randn(4, 32)
    fast = mesh.compile_torch(module, {"0.*": mb.split(0), "2.weight": mb.split(1)})
    assert "Moves: 1," in str(fast.explain(x))
    check(fast, module, x)
    nested = Function(lambda self, x: self.mlp(x[0]), mlp=module)
    fast = mesh.compile_torch(nested, {"args.0": mb.split(0)})
    check(fast, nested, [x])
    assert "args.0: 4 x 32" in str(fast.explain())


def test_changes_to_the_module_are_followed(mesh):
    module = Function(lambda self, x: self.mlp(x) * self.scale, mlp=mlp(), scale=2)
    fast, x = mesh.compile_torch(module, "tensor"), torch.randn(3, 32)
    for change in [
        lambda: None,
        lambda: module.mlp.load_state_dict(mlp().state_dict()),
        lambda: module.mlp[0].weight.data.mul_(2),
        lambda: setattr(module, "scale", 3),
        lambda: module.mlp.append(nn.Linear(32, 2)),
        lambda: module.mlp.register_forward_hook(lambda _, inputs, result: result + 1),
    ]:
        change()
        check(fast, module, x)


def test_sleep_and_unload(mesh):
    module, x = mlp(), torch.randn(3, 32)
    fast = mesh.compile_torch(module)
    with pytest.raises(mb.InputError, match="nothing has been planned"):
        fast.explain()
    check(fast, module, x)
    fast.sleep()
    check(fast, module, x)
    assert "Sequential: 4 weights" in repr(fast)
    fast.unload()
    with pytest.raises(mb.InputError, match="unloaded"):
        fast(x)


class Counted(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.linear, self.count = nn.Linear(8, 8), calls.append

    def forward(self, x):
        self.count(1)
        y = self.linear(x) * torch.arange(x.shape[0])[:, None] / x.shape[0]
        return (y.flip(0) if x.shape[0] > 9 else y), x.shape[0] + 1


def test_a_capture_serves_every_length_for_which_the_module_does_the_same(mesh):
    module = Counted(calls := [])
    fast, counts = mesh.compile_torch(module, "tensor"), []
    for rows in (3, 4, 9, 2, 10, 50, 1, 5):
        x, before = torch.randn(rows, 8), len(calls)
        found = fast(x)
        counts.append(len(calls) - before)
        with torch.no_grad():
            assert_alike(found, module(x))
    assert counts == [1, 1, 0, 0, 1, 0, 1, 0]


def test_many_captures_get_a_warning(mesh):
    fast = mesh.compile_torch(Function(lambda self, x, step: x + step))
    with pytest.warns(UserWarning, match="captured 9 times"):
        assert [fast(torch.zeros(()), step).item() for step in range(9)] == list(range(9))


def test_the_backend_of_torch_compile(mesh):
    modules = [Function(branching, mlp=mlp()) for _ in range(2)]
    for module in modules:  # Dynamo gives both the same graphs
        fast = torch.compile(module, backend="meta_backend", options={"mesh": mesh, "policy": "tensor"})
        before = sum(usage.compute_seconds for usage in mesh._usage())
        for x in (torch.ones(3, 32), -torch.ones(3, 32), torch.rand(5, 32), torch.rand(7, 32)):
            check(fast, module, x)
        assert sum(usage.compute_seconds for usage in mesh._usage()) > before
    named = {"mesh": mesh, "policy": {"0.*": mb.split(0), "2.weight": mb.split(1)}}
    check(torch.compile(module := mlp(), backend="meta_backend", options=named), module, torch.randn(3, 32))
    for options, message in [({}, "needs a mesh"), ({"mesh": mesh, "polciy": "auto"}, "no option 'polciy'")]:
        with pytest.raises(Exception, match=message):
            torch.compile(mlp(), backend="meta_backend", options=options)(torch.ones(32))
    torch.compiler.reset()


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return y.add_(x) if y is not x else y


def attention(width, heads, causal):
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))

    return Function(forward, qkv=nn.Linear(width, 3 * heads * 4), out=nn.Linear(heads * 4, width))


def over_channels(*layers):
    return Function(lambda self, x: self.layers(x.transpose(1, 2)).transpose(1, 2), layers=nn.Sequential(*layers))


def layers(width):
    sizes = st.integers(1, 5)
    plain = [nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Softplus, nn.PReLU, nn.Dropout, lambda: nn.Softmax(1)]
    sized = [
        nn.LayerNorm,
        nn.RMSNorm,
        lambda n: over_channels(nn.BatchNorm1d(n)),
        lambda n: over_channels(nn.GroupNorm(1, n)),
    ]
    return st.one_of(
        st.sampled_from(plain).map(lambda make: make()),
        st.sampled_from(sized).map(lambda make: make(width)),
        sizes.map(lambda n: Residual(nn.Linear(width, 2 * n), nn.GLU(), nn.Linear(n, width))),
        st.builds(attention, st.just(width), sizes, st.booleans()),
        st.builds(
            lambda taps, gap: over_channels(nn.Conv1d(width, width, taps, 1, "same", gap)),
            st.sampled_from([1, 3]),
            sizes,
        ),
        sizes.map(lambda n: over_channels(nn.ConvTranspose1d(width, width, n, 2), nn.AvgPool1d(2, ceil_mode=True))),
        sizes.map(lambda n: over_channels(nn.Upsample(scale_factor=1 + n / 4, mode="linear"))),
        sizes.map(lambda n: nn.TransformerEncoderLayer(width, 2, n, batch_first=True)),
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_modules(meshes, data):
    torch.manual_seed(0)
    width, presets = data.draw(st.sampled_from([4, 6, 10])), ["auto", "tensor", "heads", "batch", "layers", "sequence"]
    module = nn.Sequential(nn.Linear(3, width), *data.draw(st.lists(layers(width), min_size=1, max_size=4))).eval()
    x = torch.randn(data.draw(st.integers(1, 3)), data.draw(st.integers(2, 7)), 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check(
            meshes(data.draw(st.integers(1, 3))).compile_torch(module, data.draw(st.sampled_from(presets))), module, x
        )
