// Sends a statement and, while the index requires evidence, shows the proof instructions and diagnostics.

import { cloneTemplate, createHandler, createListItems, downloadFile, showError } from "./dom.js";
import { ProblemError } from "./errors.js";

const LABELS = { file: ["Address", "Content"], "dns-txt": ["Name", "Value"] };

function renderCopyableField(label, text, description) {
  const field = cloneTemplate("copyable", { label, text, description });
  field.copy.onclick = async () => {
    getSelection().selectAllChildren(field.text);
    field.buttonLabel.textContent = await navigator.clipboard.writeText(text).then(() => "Copied", () => "Selected");
  };
  field.copy.onblur = () => (field.buttonLabel.textContent = "Copy");
  return field.root;
}

function renderProofMethod({ kind, where, content, summary }) {
  const view = kind in LABELS ? cloneTemplate(`method-${kind}`) : cloneTemplate("method-other", { summary });
  const [locationLabel, contentLabel] = LABELS[kind] ?? ["Where", "What"];
  const proofNoun = kind === "dns-txt" ? "record" : "file";
  const renderField = (label, text) => renderCopyableField(label, text, `the ${proofNoun}’s ${label.toLowerCase()}`);
  const contents = kind === "dns-txt" ? content.split("\n") : [content];
  view.fields.append(renderField(locationLabel, where), ...contents.map((text) => renderField(contentLabel, text)));
  if (view.download) view.download.onclick = () => downloadFile("proof.json", content);
  return view.root;
}

function renderDiagnostics({ reason, findings }) {
  const headline = reason === "evidence-needed" ? "Not proved yet:" : "The index could not read a proof:";
  const view = cloneTemplate("diagnostics", { headline });
  view.lines.append(...createListItems(findings));
  return view.root;
}

const isMailProof = ({ reason, steps }) => reason === "mail-limit" || steps.some(({ kind }) => kind === "mail-code");

/** Show the proof to deploy. If the present proof lists other keys, show none until the publisher has chosen. */
function renderProofMethods(panel, { otherKeys, steps, replacementSteps }) {
  const choice = otherKeys ? panel.root.elements.earlierKeys.value : "keep";
  const shownSteps = { keep: steps, replace: replacementSteps }[choice] ?? [];
  const removal = choice === "replace" ? " Delete the old file or record: the proof must contain only what is shown here." : "";
  const instruction = `Do ${shownSteps.length > 1 ? "one of these" : "this"}, and then check.${removal}`;
  panel.introduction.textContent = choice ? instruction : "";
  panel.methods.replaceChildren(...shownSteps.map(renderProofMethod));
}

function renderMailPanel(panel, problem) {
  panel.mailCode.hidden = panel.resend.hidden = false;
  panel.root.elements.code.required = true;
  panel.check.textContent = "Confirm";
  if (problem.reason === "mail-limit") return showError(panel.root, new ProblemError(problem));
  panel.introduction.textContent = `A code is on its way to ${problem.steps[0].where}. Enter it here.`;
  panel.diagnostics.textContent = panel.root.isConnected ? "Another code was sent." : "";
}

function renderProofPanel(panel, problem, showDiagnostics) {
  if (isMailProof(problem)) return renderMailPanel(panel, problem);
  panel.keyChoice.hidden = !problem.otherKeys;
  panel.otherKeys.replaceChildren(...createListItems(problem.otherKeys ?? []));
  panel.keyChoice.onchange = () => renderProofMethods(panel, problem);
  renderProofMethods(panel, problem);
  panel.diagnostics.replaceChildren(...(showDiagnostics ? [renderDiagnostics(problem)] : []));
}

/** Return the `result` of `send`, or the `problem` if the publisher can go on to supply evidence. */
async function trySend(send, credential) {
  try {
    return { result: await send(credential) };
  } catch (error) {
    const { problem } = error;
    if (!problem?.steps && problem?.reason !== "mail-limit") throw error;
    // If mail delivery failed, the publisher has no code to enter.
    if (problem.reason === "evidence-unreachable" && isMailProof(problem)) throw new ProblemError({ reason: "mail" });
    return { problem };
  }
}

/** Call `onSuccess(result)` when `send(credential)` succeeds. Until then, show a proof form in `container`. */
export async function sendWithEvidence(send, container, { onSuccess, onCancel, showDiagnostics, earlierKeys }) {
  const firstAttempt = await trySend(send);
  if (firstAttempt.result) return onSuccess(firstAttempt.result);
  const panel = cloneTemplate("proof");
  const createRetryHandler = (getCredential) =>
    createHandler(panel.root, async () => {
      panel.diagnostics.replaceChildren();
      const { result, problem } = await trySend(send, getCredential());
      if (panel.root.isConnected) await (result ? onSuccess(result) : renderProofPanel(panel, problem, true));
    });
  panel.root.onsubmit = createRetryHandler(() => panel.root.elements.code.value.trim() || undefined);
  panel.resend.onclick = createRetryHandler(() => undefined);
  panel.cancel.onclick = onCancel;
  if (earlierKeys) panel.root.elements.earlierKeys.value = earlierKeys;
  renderProofPanel(panel, firstAttempt.problem, showDiagnostics);
  container.replaceChildren(panel.root);
}
