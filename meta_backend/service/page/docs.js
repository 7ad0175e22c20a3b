// Swagger UI, with three changes: it plays audio, it loads the examples for a key, and it offers only served routes.
const SUFFIXES = { "audio/mpeg": "mp3", "audio/ogg": "opus" };
let key = "";

// Swagger UI's own player would fetch the route again, with a GET and no body.
const playAudio = (Original, { React }) => {
  function Player({ content, contentType }) {
    const [url, setUrl] = React.useState();
    React.useEffect(() => {
      const made = URL.createObjectURL(content);
      setUrl(made);
      return () => URL.revokeObjectURL(made);
    }, [content]);
    const name = `audio.${SUFFIXES[contentType] ?? contentType.split("/")[1]}`;
    // Raw PCM has no header that would tell a browser how to play it.
    const player = contentType !== "audio/pcm" && React.createElement("audio", { controls: true, src: url });
    const link = React.createElement("a", { href: url, download: name }, `Download ${name}`);
    return React.createElement("div", null, player, React.createElement("p", null, link));
  }
  return (props) => {
    const isAudio = props.content instanceof Blob && props.contentType?.startsWith("audio/");
    return React.createElement(isAudio ? Player : Original, props);
  };
};

// Only a caller with the key gets the examples that name this server's models.
const authorize = (original, system) => (schemes) => {
  const result = original(schemes);
  key = schemes.key?.value?.trim() ?? "";
  system.specActions.download();
  return result;
};

const allowTryItOutFor = (original, system) => (state, path, method) =>
  !system.specSelectors.specJson().getIn(["paths", path, method, "x-unserved"]);

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#docs",
  deepLinking: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null,
  requestInterceptor(request) {
    if (request.loadSpec && /^[ -~]+$/.test(key)) request.headers.Authorization = `Bearer ${key}`;
    return request;
  },
  plugins: [
    () => ({
      wrapComponents: { responseBody: playAudio },
      statePlugins: { auth: { wrapActions: { authorize } }, spec: { wrapSelectors: { allowTryItOutFor } } },
    }),
  ],
});
