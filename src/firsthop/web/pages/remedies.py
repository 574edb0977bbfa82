"""The table from an error's typed reason to the form field that caused it and a remedy.

Templates use `find_remedy`. Scripts receive REMEDIES as JSON and apply the same rule in errors.js, so that
nothing depends on the wording of an error's detail.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from firsthop.core.errors import RateLimited, Reason

type Field = Literal["identity", "token", "subject", "targetUrl", "code", "listingAction"]


class Remedy(NamedTuple):
    """The `name` of a form field, or None, and a text in which `{wait}` stands for `retryAfter`."""

    field: Field | None
    text: str


_ROWS: list[tuple[tuple[str, ...], Field | None, str]] = [
    ((Reason.BAD_IDENTITY,), "identity",
     "This is not a name that anyone can own. Enter a domain such as moon-bakery.example, a name such as "
     "orders@moon-bakery.example, or an email address."),
    ((Reason.TOKEN_NEEDED,), "token", "This index is private. Enter its access token to look the name up."),
    ((Reason.BAD_DOMAIN,), "subject",
     "Enter a domain that you own, such as moon-bakery.example, and not a shared ending such as co.uk. "
     "For a name with an @, choose one of the other kinds above."),
    ((Reason.BAD_AGENT_NAME,), "subject",
     "Enter the agent’s name as name@domain, at a domain that you own. Before the @, use letters without "
     "accents, digits, dots and hyphens."),
    ((Reason.BAD_EMAIL,), "subject", "Enter one email address, such as john@example.net."),
    ((Reason.MAIL,), "subject",
     "The code could not be mailed. Check the email address. If it is right, try again later."),
    ((Reason.MAIL_LIMIT,), "code",
     "This address has had as many codes as it can get for now. Enter the last one, or ask for another "
     "in {wait}."),
    ((Reason.BAD_CODE, Reason.CREDENTIAL_SPENT), "code",
     "That code is wrong, used or too old. Check it, or choose “Send another code”."),
    ((Reason.BAD_TARGET_URL,), "targetUrl",
     "Enter the card’s whole address, starting with https://, with no spaces, user name or password."),
    ((Reason.NO_ADDRESS,), "targetUrl",
     "No public website has this address. Check the spelling of its domain."),
    ((Reason.CONNECTION, Reason.DNS, Reason.TIMEOUT, Reason.SERVER_ERROR), "targetUrl",
     "The card’s website did not answer. Check the address, or try again later."),
    ((Reason.TLS,), "targetUrl",
     "The card’s website has no valid https certificate. Ask its host to fix that."),
    ((Reason.ABSENT, Reason.REFUSED), "targetUrl",
     "There is no file at this address. Check it. An A2A card is usually at /.well-known/agent-card.json."),
    ((Reason.PROTECTED,), "targetUrl", "This address asks for a sign-in. Make the card public."),
    ((Reason.REDIRECT,), "targetUrl",
     "This address redirects. Open it in your browser, and enter the address at which you arrive."),
    ((Reason.HTML,), "targetUrl",
     "This address is a web page, not a card. Enter the address of the card’s JSON file."),
    ((Reason.NOT_A_DESCRIPTOR,), "targetUrl",
     "The file at this address is not a valid card. Ask whoever hosts the agent for the card’s address."),
    ((Reason.LISTING_CLOSED,), "listingAction",
     "This index accepts no listings, so nothing was published. Publish without a listing."),
    ((Reason.QUOTA,), None,
     "This domain has reached the index’s limit of new names or of listings, so nothing was published. "
     "Try without a listing, or again in {wait}, or ask the operator."),
    ((Reason.STATE_CHANGED,), None,
     "This was changed elsewhere after the page showed it, so nothing was done. Check it, and choose again."),
    ((Reason.OPERATOR,), None,
     "The index’s operator has suspended this name. Ask the operator to reinstate it."),
    ((Reason.BARRED,), None,
     "This key was barred as compromised. Choose “I lost my key” to publish with a new one."),
    ((Reason.CLOCK, Reason.SEQUENCE, Reason.OTHER_INDEX), None,
     "This page is out of date. Reload it, and open your key file again."),
    ((Reason.DATABASE, Reason.NOT_WRITABLE, Reason.BUSY, Reason.RESTORED), None,
     "The index cannot do this at the moment. Try again in a minute."),
    ((RateLimited.code,), None, "There were too many requests from your address. Try again in {wait}."),
]  # fmt: skip

REMEDIES: dict[str, Remedy] = {str(key): Remedy(field, text) for keys, field, text in _ROWS for key in keys}
"""The remedies by a problem's `reason` or, for a problem whose reason has none, by its `code`."""


def find_remedy(problem: Mapping[str, Any]) -> Remedy | None:
    """Return the remedy for the problem document `problem`, with `{wait}` filled in, or None."""
    remedy = REMEDIES.get(problem.get("reason") or "") or REMEDIES.get(problem["code"])
    wait = f"{-(-problem.get('retryAfter', 1) // 60)} min"
    return remedy and remedy._replace(text=remedy.text.replace("{wait}", wait))
