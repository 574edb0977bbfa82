// Renders one binding or pending claim on the manage page, with the buttons for the actions that the index allows.

import { buildPublishClaims, formatType, renderListing, TYPE_NAMES } from "./bindings.js";
import { cloneTemplate, createElement, createHandler, getElement } from "./dom.js";
import { cleanUrl } from "./statements.js";
import { formatTimestamps } from "./times.js";

// For each cause or, failing that, status: the badge's label and CSS class.
const BADGES = {
  "operator-suspension": ["Suspended by the operator", "failure"],
  "not-yet-valid": ["Not valid yet", "warning"],
  active: ["Active", "success"],
  pending: ["Not proved yet", "warning"],
  suspended: ["Paused", "warning"],
  unverifiable: ["Evidence gone", "failure"],
  expired: ["Expired", "warning"],
  revoked: ["Revoked", "failure"],
  superseded: ["Taken over", "failure"],
};
// For each cause: the page's form of the report's nextStep, which names commands.
const NEXT_STEPS = {
  replaced: "This key no longer controls it. If that was not you, choose “I lost my key” to take it back.",
  "operator-suspension": "Ask the operator to reinstate it.",
  "evidence-gone": "To use this key again, choose “Renew”, which shows the proof that it needs.",
  "not-admitted": "Choose “Change”, and save it again.",
  "validity-period": "Saving it again after that time removes the end date.",
  delegation: "To extend it, the owner must delegate again.",
  credential: "“Renew” extends it.",
  "recheck-failed": "The index could not read the proof at its last check. Choose “Renew” to see why.",
};
const SUBJECT_TYPE_NAMES = { domain: "Domain", "agent-name": "Agent name", email: "Email" };
const acceptsListings = getElement("signing").dataset.listing !== "closed";

function formatExplanation({ status, cause, explanation }) {
  if (status === "pending") return "This takes effect only when you have shown that the name is yours.";
  return formatTimestamps(`${explanation} ${NEXT_STEPS[cause] ?? ""}`);
}

/** Return the labels of the buttons of `binding`, whose `actions` come from the index's transition table. */
function listButtonLabels({ status, actions = [], listing, target, targetType }) {
  const publishLabel = { pending: "Finish publishing", revoked: "Publish again" }[status] ?? "Change";
  const labels = { publish: publishLabel, renew: "Renew", suspend: "Pause", reactivate: "Resume", revoke: "Revoke", discard: "Discard" };
  const buttons = actions.map((action) => labels[action]);
  // A listing choice is sent with a publish, which would also end a revocation or an expiry.
  if (!actions.includes("publish") || !["active", "suspended"].includes(status) || target.delegation) return buttons;
  if (listing) return [...buttons, "End listing"];
  return acceptsListings && target.method === "artifact" && TYPE_NAMES.has(targetType) ? [...buttons, "List it"] : buttons;
}

/** Return the handlers by button label. `isApplied` tests the binding that is read back after the action. */
function createActions(binding, card, submit) {
  const { subject, subjectType, targetType, targetUrl, target } = binding;
  const send = (action, text, isApplied) => submit({ action, subject, subjectType, targetType }, text, isApplied);
  const publish = (url, text, listingAction) => {
    const isApplied = (current) =>
      current?.targetUrl === url && current.status !== "revoked" && current.target.id !== target?.id &&
      (!listingAction || Boolean(current.listing) === (listingAction === "list"));
    return submit({ ...buildPublishClaims(binding, url), listingAction }, text, isApplied);
  };
  const openForm = (template, onSubmit) => {
    const { root, cancel } = cloneTemplate(template);
    root.onsubmit = createHandler(card.root, () => onSubmit(root.elements));
    cancel.onclick = () => {
      card.panel.replaceChildren();
      card.actions.firstChild.focus();
    };
    card.panel.replaceChildren(root);
    (root.elements.targetUrl ?? cancel).focus();
    return root.elements;
  };
  const openChangeForm = () => {
    openForm("change", (fields) => publish(cleanUrl(fields.targetUrl.value), "is published")).targetUrl.value = targetUrl;
  };
  return {
    Change: openChangeForm,
    "Publish again": openChangeForm,
    "Finish publishing": () => publish(targetUrl, "is published"),
    Discard: () => send("discard", "has no unfinished change any more"),
    "List it": () => openForm("list", () => publish(targetUrl, "is submitted to the catalogue", "list")),
    "End listing": () => publish(targetUrl, "is no longer listed", "unlist"),
    Renew: () => send("renew", "is renewed"),
    Pause: () => send("suspend", "is paused", (current) => current?.status === "suspended"),
    Resume: () => send("reactivate", "is resumed", (current) => current && !["suspended", "revoked"].includes(current.status)),
    Revoke: () => openForm("revoke", () => send("revoke", "is revoked", (current) => current?.status === "revoked")),
  };
}

/** Return the card of `binding`. A button calls `submitChange(binding, panel, claims, text, isApplied)`. */
export function renderBindingCard(binding, submitChange) {
  const [status, variant] = BADGES[binding.cause] ?? BADGES[binding.status];
  const card = cloneTemplate("binding", {
    subject: binding.subject,
    status,
    type: `${SUBJECT_TYPE_NAMES[binding.subjectType] ?? binding.subjectType} · ${formatType(binding)}`,
    target: binding.targetUrl,
    explanation: formatExplanation(binding),
  });
  card.status.className += ` ${variant}`;
  card.explanation.after(...renderListing(binding.listing));
  const actionsByLabel = createActions(binding, card, (...change) => submitChange(binding, card.panel, ...change));
  for (const label of listButtonLabels(binding)) {
    const className = label === "Revoke" ? "danger" : "";
    const onclick = createHandler(card.root, actionsByLabel[label]);
    card.actions.append(createElement("button", { textContent: label, className, onclick }));
  }
  return card.root;
}
