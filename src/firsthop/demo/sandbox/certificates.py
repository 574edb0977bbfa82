"""A temporary certificate authority that issues certificates for any host name."""

import ssl
from pathlib import Path

import trustme

from firsthop.files import write_atomically


class CertificateAuthority:
    """Issues certificates on demand. `file` is the path of the root certificate."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._ca = directory, trustme.CA(organization_name="firsthop sandbox")
        self._contexts: dict[str, ssl.SSLContext] = {}
        self.file = self._write_file("ca.pem", self._ca.cert_pem)

    def get_context(self, name: str) -> ssl.SSLContext:
        """Return the cached server TLS context for the host `name`."""
        if name not in self._contexts:
            self._contexts[name] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._issue_certificate(name).configure_cert(self._contexts[name])
        return self._contexts[name]

    def create_sni_context(self) -> ssl.SSLContext:
        """Return a server TLS context that selects its certificate by SNI."""

        def select_context(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
            if name:
                connection.context = self.get_context(name)

        context = self.get_context("localhost")
        context.sni_callback = select_context
        return context

    def write_certificate(self, name: str) -> tuple[Path, Path]:
        """Write a certificate and a private key for the host `name`, and return their paths."""
        issued = self._issue_certificate(name)
        certificate = self._write_file(f"{name}.pem", issued.cert_chain_pems[0])
        return certificate, self._write_file(f"{name}.key", issued.private_key_pem)

    def _issue_certificate(self, name: str) -> trustme.LeafCert:
        return self._ca.issue_cert(name, "127.0.0.1")

    def _write_file(self, name: str, content: trustme.Blob) -> Path:
        with write_atomically(self._directory / name) as file:
            file.write(content.bytes())
        return self._directory / name
