// The publish page. Its steps are name, card, key, proof and done.

import { formatBindingName, renderListing } from "./bindings.js";
import { showControl } from "./control.js";
import { createHandler, createListItems, getElement, showError } from "./dom.js";
import { formatSentence, ProblemError } from "./errors.js";
import { revealIfSupported } from "./keys.js";
import { checkForm, cleanUrl, sendStatement } from "./statements.js";
import { initializeKeyStep, runProofStep, showStep } from "./wizard.js";

const nameForm = getElement("name-form");
const cardForm = getElement("card-form");
let key, claims;
/** The last attempt to publish, which may have left a claim: its `subject`, `subjectType` and `response`. */
let attempt;

function updateSubjectLabel() {
  const { label, example } = nameForm.querySelector("[name=subjectType]:checked").dataset;
  getElement("subject-label").textContent = label;
  getElement("subject").placeholder = example;
}

function renderPreview({ card, problem }) {
  getElement("card").hidden = !card;
  getElement("card-unread").hidden = Boolean(card);
  getElement("card-summary").textContent = card ? card.name : "Not read";
  if (!card) return (getElement("card-problem").textContent = new ProblemError(problem).message);
  cardForm.elements.targetType.value = card.targetType;
  getElement("card-kind").textContent = cardForm.elements.targetType.selectedOptions[0].text;
  getElement("card-name").textContent = card.name;
  getElement("card-description").textContent = card.description;
  const omittedCount = card.skillCount - card.skills.length;
  const skills = omittedCount ? [...card.skills, `and ${omittedCount} more`] : card.skills;
  getElement("card-skills").replaceChildren(...createListItems(skills));
  getElement("card-endpoints").replaceChildren(...createListItems(card.endpoints.length ? card.endpoints : ["None"]));
  getElement("card-warnings").replaceChildren(...createListItems(card.warnings.map(formatSentence)));
  getElement("card-warnings").parentNode.hidden = !card.warnings.length;
}

function showSuccess({ bindings: [target], listing }) {
  const { subject, subjectType, targetUrl, status } = target;
  const isEmail = subjectType === "email";
  getElement("done-suspended").hidden = status !== "suspended";
  getElement("done-active").hidden = status === "suspended";
  getElement("done-binding").textContent = formatBindingName(target);
  getElement("done-listing").replaceChildren(...renderListing(listing));
  getElement("done-subject").textContent = subject;
  getElement("done-target").textContent = targetUrl;
  getElement("done-lookup").value = isEmail ? `mailto:${subject.replace(/[%?]/g, encodeURIComponent)}` : subject;
  getElement("done-email").hidden = !isEmail;
  getElement("done-http-proof").hidden = isEmail;
  showStep("done");
  if (!isEmail) showControl(key, target).catch((error) => showError(getElement("done-control"), error));
}

function publishBinding() {
  const attemptClaims = claims;
  const send = (credential) => {
    attempt = { ...attemptClaims, response: sendStatement(key, attemptClaims, { credential }) };
    return attempt.response;
  };
  runProofStep(send, { onSuccess: showSuccess });
}

async function discardClaimUnlessSame({ subject, subjectType }) {
  if (!attempt || (attempt.subject === subject && attempt.subjectType === subjectType)) return;
  await Promise.allSettled([attempt.response]);
  await sendStatement(key, { action: "discard", subject: attempt.subject, subjectType: attempt.subjectType });
  attempt = undefined;
}

nameForm.onchange = updateSubjectLabel;
nameForm.onsubmit = createHandler(nameForm, async () => {
  const fields = Object.fromEntries(new FormData(nameForm));
  const result = await checkForm({ ...fields, targetUrl: cleanUrl(fields.targetUrl) });
  await discardClaimUnlessSame(result);
  claims = { action: "publish", subject: result.subject, subjectType: result.subjectType, targetUrl: result.targetUrl };
  getElement("name-summary").textContent = `${claims.subject} → ${claims.targetUrl}`;
  renderPreview(result);
  showStep("card");
});
cardForm.onsubmit = createHandler(cardForm, () => {
  claims = { ...claims, ...Object.fromEntries(new FormData(cardForm)) };
  if (key) publishBinding();
  else showStep("key");
});
getElement("card-back").onclick = () => showStep("name");
initializeKeyStep((chosenKey) => {
  key = chosenKey;
  publishBinding();
});

if (location.hash === "#email") nameForm.querySelector("[value=email]").click();
updateSubjectLabel();
revealIfSupported();
