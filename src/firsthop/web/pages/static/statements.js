// Signs statements and posts them to the index, in the same format as the CLI.

import { ProblemError } from "./errors.js";
import { fromBase64url, toBase64url } from "./keys.js";

const STATEMENT_TYP = "firsthop-statement+jws";
const LISTING_TYP = "firsthop-listing+jws";
const { index, statementsUrl, checkUrl, now } = document.getElementById("signing").dataset;
// The index rejects a statement whose issuedAt differs much from its clock, so correct for the browser's skew.
const clockOffset = Date.now() - now * 1000;
let sequence = 0;

export const getIndexTime = () => Math.round(Date.now() - clockOffset);

const encodeUtf8 = (text) => new TextEncoder().encode(text);
const encodeSegment = (value) => toBase64url(encodeUtf8(JSON.stringify(value)));

export function decodePayload(token) {
  return JSON.parse(new TextDecoder().decode(fromBase64url(token.split(".")[1])));
}

/** Return the pasted `text` as an ASCII URL, with a scheme. The index decides whether it is valid. */
export function cleanUrl(text) {
  const trimmed = text.replace(/^[\s\p{Cf}<"“]+|[\s\p{Cf}>"”]+$/gu, "");
  const url = /^[a-z]+:(?!\d)/i.test(trimmed) ? trimmed : `https://${trimmed}`;
  return /^[ -~]*$/.test(url) ? url : (URL.parse(url)?.href ?? url);
}

async function signPayload(key, typ, payload) {
  const signingInput = `${encodeSegment({ alg: "EdDSA", kid: key.did, typ })}.${encodeSegment(payload)}`;
  return `${signingInput}.${toBase64url(await key.sign(encodeUtf8(signingInput)))}`;
}

/** Return the signed statement and, if `listingAction` is "list" or "unlist", its listing statement. */
async function signStatements(key, { listingAction, ...claims }) {
  sequence = Math.max(sequence + 1, getIndexTime());
  const issuedAt = new Date(getIndexTime()).toISOString().replace(/\.\d+/, "");
  const statement = await signPayload(key, STATEMENT_TYP, { ...claims, index, issuedAt, sequence });
  if (!listingAction) return { statement };
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", encodeUtf8(statement)));
  const statementDigest = `sha256:${Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
  return { statement, listing: await signPayload(key, LISTING_TYP, { action: listingAction, statementDigest }) };
}

/** Return the response body, or throw ProblemError. */
async function postJson(url, value) {
  let response, body;
  try {
    const headers = { "content-type": "application/json" };
    response = await fetch(url, { method: "POST", headers, body: JSON.stringify(value) });
    body = await response.json();
  } catch {
    throw new Error("The index did not answer. Check your connection, and try again.");
  }
  if (!response.ok) throw new ProblemError(body);
  return body;
}

/** Return the canonical form of `fields` and, if they have a targetUrl, a preview of the card. */
export const checkForm = (fields) => postJson(checkUrl, fields);

/** Sign `claims`, and post them with the unsigned `members`. Retries if the index has a higher sequence for `key`. */
export async function sendStatement(key, claims, members = {}) {
  for (let attemptCount = 1; ; attemptCount++) {
    try {
      return await postJson(statementsUrl, { ...(await signStatements(key, claims)), ...members });
    } catch (error) {
      if (error.problem?.reason !== "sequence" || attemptCount === 3) throw error;
      sequence = Math.max(sequence, error.problem.sequence);
    }
  }
}
