// The page for a lost key. Its steps are domain, new key, proof, and taking over the domain's names.

import { showControl } from "./control.js";
import { createHandler, getElement } from "./dom.js";
import { revealIfSupported } from "./keys.js";
import { checkForm, sendStatement } from "./statements.js";
import { initializeKeyStep, runProofStep, showStep } from "./wizard.js";

const form = getElement("name-form");
let key, domain;

async function showNames() {
  const { bindings } = await showControl(key, domain);
  getElement("no-names").hidden = bindings.length > 0;
  showStep("done");
}

function proveDomain() {
  const send = () => sendStatement(key, { action: "control", ...domain });
  runProofStep(send, { onSuccess: showNames, earlierKeys: "replace" });
}

form.onsubmit = createHandler(form, async () => {
  const text = form.elements.subject.value.split("@").at(-1);
  const { subject, subjectType } = await checkForm({ subject: text, subjectType: "domain" });
  domain = { subject, subjectType };
  getElement("name-summary").textContent = subject;
  if (key) proveDomain();
  else showStep("key");
});
initializeKeyStep((chosenKey) => {
  key = chosenKey;
  proveDomain();
});

revealIfSupported();
