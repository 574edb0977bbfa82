"""A mock OIDC issuer and SPIFFE trust domain."""

import json
import time
import uuid
from urllib.parse import parse_qs, urlsplit

from joserfc import jwt
from joserfc.jwk import ECKey, RSAKey

from firsthop.demo.sandbox import SiteResponse
from firsthop.evidence import github


def generate_key(kid, key_type="EC"):
    return (ECKey if key_type == "EC" else RSAKey).generate_key(
        "P-256" if key_type == "EC" else 2048, {"kid": kid}
    )


def sign_jwt(key, claims, header=None):
    """Return a JWT signed with `key`. Members of `claims` and `header` whose value is None are omitted."""
    alg = "ES256" if key.key_type == "EC" else "RS256"
    header = {"alg": alg, "kid": key.kid, "typ": "JWT"} | (header or {})
    header, claims = (
        {name: value for name, value in part.items() if value is not None} for part in (header, claims)
    )
    return jwt.encode(header, claims, key, algorithms=[header["alg"]])


class Issuer:
    """A mock OIDC issuer in the sandbox. By default it is GitHub Actions, which needs no server option.

    With another `url` and `platform`, pass `arguments` to the server.
    """

    def __init__(self, sandbox, url=github.ISSUER_URL, platform="github", clock=time.time, key_type="EC"):
        self.site, self.url, self.clock = sandbox.site, url, clock
        self.setting = f"{platform}={url}"
        self.arguments = ["--oidc-issuer", self.setting]
        self.site.put(f"{url}/.well-known/openid-configuration", {"issuer": url, "jwks_uri": f"{url}/keys"})
        self.rotate_key(key_type)
        self.add_repository("acme/agent")

    def rotate_key(self, key_type="EC"):
        self.key = generate_key(uuid.uuid4().hex, key_type)
        self.site.put(f"{self.url}/keys", {"keys": [self.key.as_dict(private=False, use="sig")]})

    def add_repository(self, name, id=1001, default_branch="main"):
        """Serve a public repository from the mock GitHub API."""
        self.site.put(f"{github.API_URL}/repos/{name}", {"id": id, "default_branch": default_branch})

    def issue_token(self, audience, **overrides):
        """Return a token for a push to the default branch of acme/agent. `overrides` replace claims."""
        now = int(self.clock())
        claims = {
            "iss": self.url,
            "aud": audience,
            "sub": "repo:acme/agent:ref:refs/heads/main",
            "jti": str(uuid.uuid4()),
            "iat": now,
            "nbf": now - 600,
            "exp": now + 300,
            "repository": "acme/agent",
            "repository_id": "1001",
            "event_name": "push",
            "ref": "refs/heads/main",
            "ref_type": "branch",
            "head_ref": "",
            "base_ref": "",
        }
        return sign_jwt(self.key, claims | overrides)

    def create_job_environment(self, **overrides):
        """Serve a token endpoint, and return the environment variables of a job with `id-token: write`."""
        url, secret = f"https://runner.example/{uuid.uuid4()}", uuid.uuid4().hex

        def handle_token_request(request):
            if request.headers.get("Authorization") != f"Bearer {secret}":
                return SiteResponse({"message": "Unauthorized"}, 401)
            [audience] = parse_qs(urlsplit(request.url).query)["audience"]
            return SiteResponse({"count": 1, "value": self.issue_token(audience, **overrides)})

        self.site.set_handler(url, handle_token_request)
        return {
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{url}?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": secret,
        }


class TrustDomain:
    """A mock trust domain whose bundle is a file in `directory`. Pass `arguments` to the server."""

    def __init__(self, directory, name="prod.example", clock=time.time):
        self.name, self.clock, self.file = name, clock, directory / f"{name}.bundle.json"
        self.setting = f"{name}={self.file}"
        self.arguments = ["--spiffe-bundle", self.setting]
        self.rotate_keys()

    def rotate_keys(self):
        self.key, self.x509_key = generate_key(uuid.uuid4().hex), generate_key("x509")
        keys = [
            self.x509_key.as_dict(private=False) | {"use": "x509-svid"},
            self.key.as_dict(private=False) | {"use": "jwt-svid"},
        ]
        self.file.write_text(json.dumps({"keys": keys, "spiffe_sequence": 1}, indent=2))

    def issue_token(self, audience, key=None, header=None, **overrides):
        """Return a JWT-SVID for spiffe://NAME/api. `overrides` replace claims."""
        now = int(self.clock())
        claims = {"sub": f"spiffe://{self.name}/api", "aud": [audience], "iat": now, "exp": now + 300}
        return sign_jwt(key or self.key, claims | {"jti": str(uuid.uuid4())} | overrides, header)
