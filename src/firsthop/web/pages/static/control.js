// Lists a domain proof's other keys and the names that removed keys published, for a take-over.

import { buildPublishClaims, formatBindingName, getExpectedBinding } from "./bindings.js";
import { cloneTemplate, createHandler, createListItems, getElement } from "./dom.js";
import { decodePayload, getIndexTime, sendStatement } from "./statements.js";

async function fetchControl(key, { subject, subjectType }) {
  const pages = [];
  do pages.push(await sendStatement(key, { action: "control", subject, subjectType, after: pages.at(-1)?.after }));
  while (pages.at(-1).after);
  return { otherKeys: pages[0].otherKeys, bindings: pages.flatMap((page) => page.bindings) };
}

function canTakeOver({ status, target }) {
  if (status !== "unverifiable") return false;
  return !(Date.parse(decodePayload(target.statement).expiresAt) <= getIndexTime());
}

function renderBindings(section, bindings) {
  section.hidden = !bindings.length;
  const lines = bindings.map((binding) => `${formatBindingName(binding)} → ${binding.targetUrl}`);
  section.querySelector("ul").append(...createListItems(lines));
}

/** Show who else controls the domain of `subject`, whose proof lists `key`, and return the index's report. */
export async function showControl(key, subject, takenOver = []) {
  const report = await fetchControl(key, subject);
  const view = cloneTemplate("control");
  const stopped = report.bindings.filter(canTakeOver);
  view.others.hidden = !report.otherKeys.length;
  view.keys.append(...createListItems(report.otherKeys));
  renderBindings(view.dependent, report.bindings.filter(({ live }) => live));
  renderBindings(view.stopped, stopped);
  renderBindings(view.inactive, report.bindings.filter((binding) => !binding.live && !canTakeOver(binding)));
  renderBindings(view.takenOver, takenOver);
  view.takeOver.onclick = createHandler(getElement("done-control"), async () => {
    const published = [...takenOver];
    try {
      for (const binding of stopped) await takeOverBinding(key, binding, stopped, published);
    } finally {
      await showControl(key, subject, published);
    }
  });
  getElement("done-control").replaceChildren(view.root);
  if (takenOver.length) view.takenOver.focus();
  return report;
}

async function takeOverBinding(key, binding, stopped, published) {
  // The first publish of a subject supersedes all of its previous owner's bindings, whatever their type.
  const isFirst = binding === stopped.find(({ subject }) => subject === binding.subject);
  const expectedBinding = isFirst ? getExpectedBinding(binding) : undefined;
  const { bindings } = await sendStatement(key, buildPublishClaims(binding, binding.targetUrl), { expectedBinding });
  published.push(...bindings);
}
