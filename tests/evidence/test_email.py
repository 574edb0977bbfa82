import asyncio

import pytest

from firsthop.core.errors import RateLimited, Unauthorized, Unavailable

EMAIL_SUBJECT = "mailto:John@Example.net"


@pytest.fixture
def harness(create_harness, sandbox):
    return create_harness(smtp=sandbox.smtp, mail_from=sandbox.mail_from)


@pytest.fixture
def request_code(harness, sandbox):
    async def send_request(subject=EMAIL_SUBJECT, **fields):
        assert (await harness.check_claim(subject, **fields)).grants == ()
        return sandbox.mailbox.messages[-1].text.split()[2]

    return send_request


def fetch_code_rows(harness):
    with harness.index.db.read() as connection:
        return connection.fetch_all("SELECT * FROM mail_codes")


async def test_mailed_code_proves_address_and_is_normalized(harness, sandbox, request_code, clock):
    code = await request_code()
    [message] = sandbox.mailbox.messages
    assert message.to == "john@example.net"
    assert harness.key in message.text and harness.url in message.text
    proof = await harness.check_claim(EMAIL_SUBJECT, code)
    assert proof.find_grant(harness.key, harness.url)
    assert proof.single_use[1] == clock() + 1800
    retyped_code = f" {code.lower().replace('-', ' ').replace('0', 'o').replace('1', 'l')}\n"
    assert (await harness.check_claim(EMAIL_SUBJECT, retyped_code)).single_use == proof.single_use


async def test_code_is_bound_to_address_key_and_index(harness, request_code):
    code = await request_code()
    for subject, fields in [
        ("mailto:john+a@example.net", {}),
        (EMAIL_SUBJECT, {"key": harness.other_key}),
        (EMAIL_SUBJECT, {"index": "https://second.example"}),
    ]:
        with pytest.raises(Unauthorized):
            await harness.check_claim(subject, code, **fields)


async def test_code_expires(harness, request_code, clock):
    code = await request_code()
    clock.advance(1799)
    assert await harness.is_authorized(EMAIL_SUBJECT, code)
    clock.advance(1)
    with pytest.raises(Unauthorized, match="expired"):
        await harness.check_claim(EMAIL_SUBJECT, code)


@pytest.mark.parametrize(("failure_count", "remains_valid"), [(4, True), (5, False)])
async def test_concurrent_failed_attempts_invalidate_code(
    harness, request_code, failure_count, remains_valid
):
    code = await request_code()
    guesses = [harness.check_claim(EMAIL_SUBJECT, f"{n}\0\ud800") for n in range(failure_count)]
    assert {type(error) for error in await asyncio.gather(*guesses, return_exceptions=True)} == {Unauthorized}
    [result] = await asyncio.gather(harness.check_claim(EMAIL_SUBJECT, code), return_exceptions=True)
    assert isinstance(result, Unauthorized) != remains_valid


async def test_failed_attempts_by_other_key_do_not_invalidate_code(harness, request_code):
    code = await request_code()
    for _ in range(4):
        await request_code(key=harness.other_key)
    for _ in range(9):
        with pytest.raises(Unauthorized):
            await harness.check_claim(EMAIL_SUBJECT, "wrong", key=harness.other_key)
    assert await harness.is_authorized(EMAIL_SUBJECT, code)


async def test_mailbox_rate_limit_is_shared_across_nodes(harness, create_harness, sandbox, clock):
    second_node = create_harness(
        data=harness.index.settings.data, smtp=sandbox.smtp, mail_from=sandbox.mail_from
    )
    requests = [
        node.check_claim(f"mailto:john+{n}@example.net") for n in range(4) for node in (harness, second_node)
    ]
    errors = [
        result
        for result in await asyncio.gather(*requests, return_exceptions=True)
        if isinstance(result, RateLimited)
    ]
    assert [error.members for error in errors] == [{"retryAfter": 3600}] * 3
    assert len(sandbox.mailbox.messages) == 5
    clock.advance(3599)
    await harness.evidence.prune_mail_codes()
    with pytest.raises(RateLimited):
        await harness.check_claim(EMAIL_SUBJECT)
    clock.advance(2)
    await harness.evidence.prune_mail_codes()
    assert fetch_code_rows(harness) == []


async def test_address_and_code_are_not_stored(harness, request_code):
    code = await request_code()
    [row] = fetch_code_rows(harness)
    assert not any(text in repr(row) for text in ("john", "example", code[:5]))


async def test_failed_delivery_removes_code(create_harness, sandbox):
    harness = create_harness(smtp=f"smtps://127.0.0.1:{sandbox.smtp_port}", mail_from=sandbox.mail_from)
    with pytest.raises(Unavailable, match="mail server"):
        await harness.check_claim(EMAIL_SUBJECT)
    assert fetch_code_rows(harness) == []
