// DOM utilities. All text is assigned through textContent, so third-party text is never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

/** Clone the <template> `id` and fill its slots from `texts`. Return `root` and the elements by data-slot name. */
export function cloneTemplate(id, texts = {}) {
  const root = getElement(id).content.firstElementChild.cloneNode(true);
  const slots = Object.fromEntries([...root.querySelectorAll("[data-slot]")].map((e) => [e.dataset.slot, e]));
  for (const [name, text] of Object.entries(texts)) slots[name].textContent = text;
  return { root, ...slots };
}

export function downloadFile(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  createElement("a", { href, download: name }).click();
}

export const createListItems = (texts) => texts.map((textContent) => createElement("li", { textContent }));

/** Show `error` beside the input in `container` that `error.field` names, or else at the end of `container`. */
export function showError(container, { message, field }) {
  const notice = createElement("p", { className: "notice failure error", role: "alert", textContent: message });
  const input = field && container.querySelector(`[name="${field}"]:not([hidden] *)`);
  if (!input) return container.append(notice);
  (input.closest("label") ?? input).after(notice);
  Object.assign(input, { ariaInvalid: "true", ariaErrorMessageElements: [notice] }).focus();
}

/** Remove the outcome of every earlier action, so that it is not taken for that of the next. */
function clearMessages() {
  for (const notice of document.querySelectorAll(".error")) notice.remove();
  for (const notice of document.querySelectorAll(".message")) notice.hidden = true;
  for (const input of document.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
}

/** Return an event handler that runs `action` unless `container` is busy, and shows any error in `container`. */
export function createHandler(container, action) {
  return async (event) => {
    event.preventDefault();
    if (container.ariaBusy) return;
    clearMessages();
    container.ariaBusy = "true";
    try {
      await action(event);
    } catch (error) {
      showError(container, error);
    } finally {
      container.ariaBusy = null;
    }
  };
}
