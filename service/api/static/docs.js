// The link that `dimprobe serve` prints carries the token. It is kept for this tab, and taken out of the address.
const offered = new URLSearchParams(location.search).get("token");
if (offered) {
  sessionStorage.token = offered;
  history.replaceState(null, "", location.pathname + location.hash);
}

const docs = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#docs",
  deepLinking: true,
  // With a validator set, Swagger UI would send the document's address to swagger.io.
  validatorUrl: null,
  defaultModelsExpandDepth: 0,
  onComplete: () => sessionStorage.token && docs.preauthorizeApiKey("token", sessionStorage.token),
});
