"""A write workload that records what an index acknowledged, and verifies that it is durable."""

import http.client
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from firsthop.client.audit import Auditor
from firsthop.core.errors import Unavailable
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.keys import PrivateKey
from firsthop.core.receipts import Receipt
from firsthop.core.statements import Statement, sign_statement
from tests.support.system import wait_until

NO_RATE_LIMIT_ARGUMENTS = tuple(
    f"--limit={rate}=1000000000"
    for rate in ("statements_per_hour", "refusals_per_minute", "misses_per_minute")
)
CARD_MEDIA_TYPE = "application/a2a-agent-card+json"


@dataclass
class RawResponse:
    status: int
    """0 if the request failed with no response."""
    headers: dict = field(default_factory=dict)
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)


def send_request(url, document=None, headers=None, method=None):
    """Send one request on a new connection. The default method is POST if `document` is given."""
    parts = urlsplit(url)
    body = document if document is None or isinstance(document, bytes) else json.dumps(document)
    headers = {"content-type": "application/json"} | (headers or {})
    with closing(http.client.HTTPConnection(parts.netloc, timeout=40)) as connection:
        try:
            target = url.partition(parts.netloc)[2]
            connection.request(method or ("GET" if body is None else "POST"), target, body, headers)
            response = connection.getresponse()
            return RawResponse(
                response.status,
                {name.lower(): value for name, value in response.getheaders()},
                response.read(),
            )
        except OSError, http.client.HTTPException:
            return RawResponse(0)


def resolve_subject(url, subject, headers=None):
    return send_request(url + "/resolve", {"identity": subject}, headers)


def wait_until_ready(url):
    wait_until(lambda: send_request(url + "/ready?writes=false").status == 200, 90)


class WorkloadPublisher:
    """A publisher of one subject. The default subject is its own did:key, which needs no proof."""

    def __init__(self, index_url, subject=None):
        self.index_url, self.key = index_url, PrivateKey.generate()
        self.subject = subject or self.key.public.did
        self.first_statement = self.build_submission("publish", 1)
        self.finished = False
        self.possible_states = {"absent"}
        """Target URLs, "revoked" or "absent". An unacknowledged write adds a second possibility."""

    def get_target_url(self, sequence):
        return f"https://cards.example/{sequence}"

    def build_submission(self, action, sequence):
        target = (
            {"target_type": CARD_MEDIA_TYPE, "target_url": self.get_target_url(sequence)}
            if action == "publish"
            else {}
        )
        statement = Statement(
            action=action,
            index=self.index_url,
            issued_at=to_utc_datetime(time.time()),
            sequence=sequence,
            subject=self.subject,
            **target,
        )
        return {"statement": sign_statement(self.key, statement)}

    def fetch_state(self, url):
        response = resolve_subject(url, self.subject)
        if response.status == 200:
            return response.json["entries"][0]["data"]["targetUrl"]
        return {404: "absent", 410: "revoked"}.get(response.status, repr(response))


class Workload:
    def __init__(self, index_url, home):
        self.index_url, self._home = index_url, home
        self.publishers, self.receipts, self.failed_responses = [], [], []
        self._verified_count = 0

    def submit_statement(self, url, publisher, action, sequence):
        """Submit one statement, and return whether it was acknowledged."""
        state = publisher.get_target_url(sequence) if action == "publish" else "revoked"
        response = send_request(url + "/statements", publisher.build_submission(action, sequence))
        if response.status == 200:
            publisher.possible_states = {state}
            self.receipts += [Receipt(**receipt) for receipt in response.json["receipts"]]
        else:
            publisher.possible_states.add(state)
            self.failed_responses.append(response)
        return response.status == 200

    def run_publisher(self, url, *actions):
        """Perform `actions` as a new publisher, stopping at the first unacknowledged write."""
        publisher = WorkloadPublisher(self.index_url)
        self.publishers.append(publisher)
        publisher.finished = all(
            self.submit_statement(url, publisher, action, sequence)
            for sequence, action in enumerate(actions, 1)
        )
        return publisher

    @contextmanager
    def run_in_background(self, *urls):
        """Write and audit in background threads. The block is entered after the first writes succeed."""
        stop_event = threading.Event()

        def run_writer(seed):
            random_generator = random.Random(seed)
            while not stop_event.is_set():
                actions = random_generator.choice(
                    [["publish"], ["publish", "revoke"], ["publish", "publish"]]
                )
                if not self.run_publisher(random_generator.choice(urls), *actions).finished:
                    stop_event.wait(0.1)

        def run_auditor():
            with Auditor(urls[0], home=self._home) as auditor:
                while not stop_event.wait(0.05):
                    with suppress(Unavailable):
                        auditor.audit()

        with ThreadPoolExecutor(5) as pool:
            tasks = [*(pool.submit(run_writer, seed) for seed in range(4)), pool.submit(run_auditor)]
            try:
                self.wait_for_writes()
                yield
            finally:
                stop_event.set()
        for task in tasks:
            task.result()

    def wait_for_writes(self, count=10):
        expected_count = len(self.receipts) + count
        wait_until(lambda: len(self.receipts) >= expected_count, 90)

    def verify_durability(self, url, *, recent=False, replay_status=409):
        """Assert that every acknowledged write is served and logged, and that replays are rejected.

        With `recent`, previously verified publishers are checked only through their receipts.
        """
        wait_until_ready(url)
        assert [response for response in self.failed_responses if response.status not in (0, 503)] == []
        for publisher in self.publishers[self._verified_count if recent else 0 :]:
            if publisher.possible_states == {"revoked"}:
                assert send_request(url + "/statements", publisher.first_statement).status == replay_status
            state = publisher.fetch_state(url)
            assert state in publisher.possible_states
        self._verified_count = len(self.publishers)
        assert len({receipt.position for receipt in self.receipts}) == len(self.receipts) > 0
        with Auditor(url, home=self._home) as auditor:
            return auditor.audit(self.receipts)
