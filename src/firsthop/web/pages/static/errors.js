// Converts the index's problem documents to errors with a form field and a remedy, by the table in remedies.py.

import { getElement } from "./dom.js";
import { formatTimestamps } from "./times.js";

const REMEDIES = JSON.parse(getElement("signing").dataset.remedies);

export function formatSentence(text) {
  const capitalized = text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  return formatTimestamps(capitalized.endsWith(".") ? capitalized : `${capitalized}.`);
}

/** An error response: `problem` is the RFC 9457 document, and `field` the name of the input that caused it. */
export class ProblemError extends Error {
  constructor(problem) {
    const [field, text] = REMEDIES[problem.reason] ?? REMEDIES[problem.code] ?? [null, formatSentence(problem.detail)];
    super(text.replace("{wait}", `${Math.ceil((problem.retryAfter ?? 1) / 60)} min`));
    Object.assign(this, { problem, field });
  }
}
