"""One certificate for every listener, and one authority for whatever we call."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc
from cyclopts import Parameter

from kvhome.errors import UserError


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TlsSettings:
    tls_cert: Path | None = None
    """A certificate chain, in PEM. With it, every listener speaks TLS."""
    tls_key: Path | None = None
    """That certificate's private key."""
    tls_ca: Path | None = None
    """The authority that signed the engines' and workers' certificates, if not a public one."""

    def server_context(self) -> ssl.SSLContext | None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise UserError("--tls-cert and --tls-key go together")
        if not self.tls_cert:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            unusable = isinstance(error, ssl.SSLError)
            cause = "they are not an unencrypted pair in PEM" if unusable else error.strerror
            raise UserError(f"cannot use {self.tls_cert} and {self.tls_key}: {cause}") from None
        return context

    def client_context(self) -> ssl.SSLContext:
        return trusting(self.tls_ca)

    def peer_context(self) -> ssl.SSLContext | None:
        """Replicas call each other by address, so they trust their common certificate itself."""
        if not self.tls_cert:
            return None
        context = trusting(self.tls_cert)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.tls_ca:
            context.load_verify_locations(self.tls_ca)
        return context

    def grpc_server_credentials(self) -> grpc.ServerCredentials | None:
        if not (self.server_context() and self.tls_cert and self.tls_key):
            return None
        return grpc.ssl_server_credentials(
            [(self.tls_key.read_bytes(), self.tls_cert.read_bytes())]
        )

    def grpc_channel_credentials(self) -> grpc.ChannelCredentials | None:
        """None without --tls-ca."""
        return grpc.ssl_channel_credentials(self.tls_ca.read_bytes()) if self.tls_ca else None


def trusting(authority: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authority)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot use {authority}: {cause}") from None
