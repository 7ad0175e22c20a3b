// Shows the text that the plan node returns.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "meta-backend.plan",
  nodeCreated(node) {
    if (node.comfyClass !== "MetaBackendPlan") return;
    const box = document.createElement("pre");
    box.className = "meta-backend-plan";
    box.style.cssText = "margin: 0; overflow: auto; white-space: pre-wrap; font-size: 11px; color: var(--input-text)";
    node.addDOMWidget("plan", "meta-backend-plan", box, { serialize: false }).serialize = false;

    const others = node.onExecuted;
    node.onExecuted = function (output) {
      others?.call(this, output);
      box.textContent = output.text.join("\n");
    };
  },
});
