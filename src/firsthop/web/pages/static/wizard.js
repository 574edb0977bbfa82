// The steps that the publish and recover pages share: step navigation, and making or opening a key.

import { createElement, createHandler, downloadFile, getElement, showError } from "./dom.js";
import { generateKey, readKeyFile } from "./keys.js";
import { sendWithEvidence } from "./proof.js";

const KEY_FILE = "firsthop-key.jwk";

export function showStep(name) {
  for (const step of document.querySelectorAll(".steps > li")) step.ariaCurrent = null;
  getElement(`step-${name}`).ariaCurrent = "step";
  getElement(`step-${name}`).querySelector("h2").focus();
  getElement("edit").hidden = name === "done";
}

/** Call `onKey(key)` when the publisher has made and saved a key, or opened a key file. */
export function initializeKeyStep(onKey) {
  const acceptKey = (key) => {
    getElement("key-summary").textContent = key.did;
    onKey(key);
  };
  getElement("new-key").onclick = createHandler(getElement("key-choice"), async () => {
    const { key, text } = await generateKey();
    downloadFile(KEY_FILE, text);
    getElement("key-download").onclick = () => downloadFile(KEY_FILE, text);
    getElement("key-saved").onclick = () => acceptKey(key);
    getElement("key-choice").hidden = true;
    getElement("key-generated").hidden = false;
    getElement("key-saved").focus();
  });
  getElement("key-file").onchange = createHandler(getElement("key-choice"), async ({ target: { files } }) => {
    if (files.length) acceptKey(await readKeyFile(files[0]));
  });
}

/** Show the proof step until `send` succeeds. Any other error returns to the first step. */
export async function runProofStep(send, options) {
  // Each attempt gets a new container, so a late response for a previous subject renders into a detached node.
  const container = createElement("div");
  container.append(createElement("p", { role: "status", textContent: "Asking the index…" }));
  getElement("evidence").replaceChildren(container);
  showStep("proof");
  try {
    await sendWithEvidence(send, container, { ...options, onCancel: () => showStep("name") });
  } catch (error) {
    if (!container.isConnected) return;
    showStep("name");
    showError(getElement("name-form"), error);
  }
}

getElement("edit").onclick = () => showStep("name");
