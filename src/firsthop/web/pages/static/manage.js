// The manage page: reads a key's bindings and history, and sends the statements that change them.

import { renderBindingCard } from "./binding_card.js";
import { formatBindingName, formatType, getExpectedBinding } from "./bindings.js";
import { cloneTemplate, createHandler, getElement } from "./dom.js";
import { ProblemError } from "./errors.js";
import { readKeyFile, revealIfSupported } from "./keys.js";
import { sendWithEvidence } from "./proof.js";
import { sendStatement } from "./statements.js";
import { formatTime, formatTimestamps } from "./times.js";

const EVENT_NAMES = { suspended: "Paused", reactivated: "Resumed", superseded: "Replaced", unverifiable: "Evidence gone" };
const requestedPageCounts = { status: 1, history: 1 };
let key, shownBindings;

const isSameSubject = (first, second) => first.subject === second.subject && first.subjectType === second.subjectType;

/** Return the binding in `reports` that a statement about `binding`, which can be a claim, affects. */
function findBinding(reports, binding) {
  return reports.find((report) => report.target && isSameSubject(report, binding) && report.targetType === binding.targetType);
}

function showMessage(textContent, variant) {
  Object.assign(getElement("confirmation"), { textContent, className: `notice ${variant} message`, hidden: false }).focus();
}

/** Describe what a lookup finds, wherever the confirmation of `action` alone would mislead. */
function describeLookup(action, current, reports) {
  if (["suspend", "revoke", "discard"].includes(action)) {
    const types = reports.filter(({ live }) => live).map(formatType);
    return types.length ? `. A lookup still finds its ${types.join(" and its ")}.` : ".";
  }
  if (current?.live) return ".";
  return current?.status === "suspended" ? ", but is still paused." : ", but a lookup does not find it.";
}

/** Send `claims` for the `binding` as it was shown, then report the state that is read back from the index. */
async function submitChange(binding, panel, claims, text, isApplied) {
  const expectedBinding = getExpectedBinding(findBinding(shownBindings, binding));
  const send = (credential) =>
    sendStatement(key, claims, { credential, expectedBinding }).catch((error) => {
      const { code, reason } = error.problem ?? {};
      if (reason === "state-changed" || ["revoked", "not-found"].includes(code)) return { isOutdated: true };
      throw error;
    });
  const onSuccess = async ({ isOutdated }) => {
    const { subject, subjectType } = binding;
    const [{ bindings }] = await Promise.all([sendStatement(key, { action: "status", subject, subjectType }), refreshPage()]);
    const current = findBinding(bindings, binding);
    // An outdated action whose effect is already there was repeated, as after a lost response.
    if (isApplied ? isApplied(current) : !isOutdated) {
      showMessage(`${formatBindingName(binding)} ${text}${describeLookup(claims.action, current, bindings)}`, "success");
    } else {
      showMessage(`${formatBindingName(binding)}: ${new ProblemError({ reason: "state-changed" }).message}`, "failure");
    }
  };
  const onCancel = createHandler(panel, () => refreshPage().then(() => getElement("bindings-heading").focus()));
  await sendWithEvidence(send, panel, { onSuccess, onCancel, showDiagnostics: true });
  panel.querySelector(":is(input, button):not([hidden], [hidden] *)")?.focus();
}

function renderHistoryItem(receipt) {
  const { event, time, subject = "", targetUrl, note } = JSON.parse(receipt.record);
  return cloneTemplate("event", {
    time: formatTime(time),
    event: EVENT_NAMES[event] ?? event[0].toUpperCase() + event.slice(1).replaceAll("-", " "),
    subject,
    detail: [targetUrl, note && formatTimestamps(note)].filter(Boolean).join(" · "),
  }).root;
}

async function fetchPages(action) {
  const pages = [await sendStatement(key, { action })];
  while (pages.at(-1).after && pages.length < requestedPageCounts[action]) {
    pages.push(await sendStatement(key, { action, after: pages.at(-1).after }));
  }
  return pages;
}

async function refreshPage() {
  const [reports, histories] = await Promise.all([fetchPages("status"), fetchPages("history")]);
  const { barred, replaced } = reports[0];
  shownBindings = reports.flatMap((report) => report.bindings);
  const cards = [...replaced, ...shownBindings].map((binding) =>
    renderBindingCard(barred ? { ...binding, actions: [] } : binding, submitChange),
  );
  getElement("did").textContent = key.did;
  getElement("barred").hidden = !barred;
  getElement("no-bindings").hidden = cards.length > 0;
  getElement("bindings").replaceChildren(...cards);
  getElement("history").replaceChildren(...histories.flatMap((history) => history.receipts).map(renderHistoryItem));
  getElement("more-bindings").hidden = !reports.at(-1).after;
  getElement("more-history").hidden = !histories.at(-1).after;
  getElement("key-details").hidden = false;
}

getElement("key-file").onchange = createHandler(getElement("key-form"), async ({ target: { files } }) => {
  if (!files.length) return;
  getElement("key-details").hidden = true;
  key = await readKeyFile(files[0]);
  await refreshPage();
  getElement("bindings-heading").focus();
});
getElement("refresh").onclick = createHandler(getElement("key-details"), refreshPage);
for (const [action, id] of [["status", "more-bindings"], ["history", "more-history"]]) {
  getElement(id).onclick = createHandler(getElement(id).parentNode, () => {
    requestedPageCounts[action]++;
    return refreshPage();
  });
}

revealIfSupported();
