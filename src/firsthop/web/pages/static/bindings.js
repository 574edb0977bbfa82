// Describes bindings and listings, and builds the parts of a statement that derive from a binding.

import { cloneTemplate, getElement } from "./dom.js";
import { decodePayload, getIndexTime } from "./statements.js";
import { formatTimestamps } from "./times.js";

export const TYPE_NAMES = new Map(Object.entries(JSON.parse(getElement("signing").dataset.targetTypes)));
// For each status of a listing: the badge's label and CSS class.
const LISTING_BADGES = {
  live: ["Listed", "success"],
  queued: ["Waiting", "warning"],
  failing: ["Card unreadable", "failure"],
  rejected: ["Rejected", "failure"],
  inactive: ["Hidden", ""],
};

export const formatType = ({ targetType }) => TYPE_NAMES.get(targetType) ?? targetType;

export const formatBindingName = (binding) => `${binding.subject} (${formatType(binding)})`;

/** Return the elements that show the status of `listing`, which can be undefined. */
export function renderListing(listing) {
  if (!listing) return [];
  const [status, variant] = LISTING_BADGES[listing.status];
  const view = cloneTemplate("listing", { status, explanation: formatTimestamps(listing.explanation) });
  view.status.className += ` ${variant}`;
  return [view.root];
}

/** Return the precondition that the index still has `binding` as the page showed it. */
export const getExpectedBinding = (binding) => binding && { id: binding.target.id, status: binding.target.status };

/** Return claims that publish the binding at `newUrl` and retain its previous statement's other claims. */
export function buildPublishClaims({ subject, subjectType, targetType, targetUrl, target }, newUrl) {
  const { targetDigest, expiresAt, ...retainedClaims } = target?.statement ? decodePayload(target.statement) : {};
  return {
    ...retainedClaims,
    action: "publish",
    subject,
    subjectType,
    targetType,
    targetUrl: newUrl,
    targetDigest: newUrl === targetUrl ? targetDigest : undefined,
    expiresAt: Date.parse(expiresAt) > getIndexTime() ? expiresAt : undefined,
  };
}
