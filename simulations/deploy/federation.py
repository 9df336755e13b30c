"""A federation's keys: one folder for the server, and one for each site. Light to import."""

import datetime
import ipaddress
import json
import os
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fl_robust.errors import InputError
from simulations.data.names import natural_order
from simulations.deploy.processes import LOOPBACK, listening
from simulations.storage.experiment_file import parse_toml
from simulations.storage.files import locked

SETTINGS, AUTHORITY = "federation.toml", "ca.crt"
PORT, SECRET = ".superlink.json", ".superlink.secret"
"""Files in the folder of a server that is running."""

_VALID = datetime.timedelta(days=5 * 365)


@dataclass(frozen=True)
class _Folder:
    path: Path

    @property
    def authority(self) -> Path:
        return self.path / AUTHORITY

    @property
    def address(self) -> str:
        """Where the sites reach the server, as HOST:PORT."""
        try:
            address = parse_toml((self.path / SETTINGS).read_text("utf-8-sig"), "it")["address"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"Cannot read the address in {self.path / SETTINGS}: {error}"
            ) from None
        split_address(str(address))
        return address

    def only_one(self, what: str) -> AbstractContextManager[None]:
        """Lock this folder against a second `what`: a server, a run or a node."""
        busy = f"A {what} is already using {self.path}. Stop it first."
        return locked(self.path, f".{what}.lock", busy)

    def _require(self, key: Path, whose: str) -> None:
        if not (key.is_file() and self.authority.is_file()):
            raise InputError(
                f"{self.path} is not {whose} folder: it needs {key.name} and {AUTHORITY}. "
                "Give one that `fl-robust deploy init` made."
            )
        if key.stat().st_mode & 0o077:  # as copying and unpacking often leave it
            key.chmod(0o600)


class SiteFolder(_Folder):
    """What one site holds: its private key, the server's address, and the CA's certificate."""

    @classmethod
    def at(cls, path: Path) -> "SiteFolder":
        folder = cls(path.absolute())
        folder._require(folder.key, "a site's")
        return folder

    @property
    def key(self) -> Path:
        return self.path / "site.key"


class ServerFolder(_Folder):
    """What the server holds: its certificate and key, and each site's public key."""

    @classmethod
    def at(cls, path: Path) -> "ServerFolder":
        folder = cls((path / "server" if (path / "server").is_dir() else path).absolute())
        folder._require(folder.certificate, "a server's")
        return folder

    @property
    def certificate(self) -> Path:
        """The file with the server's certificate, followed by its private key."""
        return self.path / "server.pem"

    def site_keys(self) -> dict[str, bytes]:
        """Return the sites' public keys in Flower's PEM form, ordered by client number."""
        keys = {}
        for file in sorted(self.path.glob("sites/*.pub"), key=lambda f: natural_order(f.stem)):
            try:
                key = serialization.load_ssh_public_key(file.read_bytes())
            except ValueError:
                key = None
            if not isinstance(key, ec.EllipticCurvePublicKey):
                raise InputError(
                    f"{file} is not an OpenSSH ECDSA public key. Replace or delete it."
                )
            keys[file.stem] = key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        if len(set(keys.values())) < len(keys):
            raise InputError(f"Two sites in {self.path / 'sites'} have the same key. Delete one.")
        return keys


@dataclass(frozen=True)
class Endpoint:
    """A SuperLink or SuperNode on this host, and the secret that is needed to fetch its tasks."""

    port: int
    secret: bytes
    authority: bytes | None = None

    @classmethod
    def of_server(cls, folder: ServerFolder) -> "Endpoint":
        """Find the SuperLink that runs for `folder`. One that is starting is given a minute."""
        secret, port_file, end = folder.path / SECRET, folder.path / PORT, time.monotonic() + 60
        while secret.exists() and not port_file.exists() and time.monotonic() < end:
            time.sleep(0.1)
        with suppress(FileNotFoundError):
            if listening(LOOPBACK, port := json.loads(port_file.read_bytes())):
                return cls(port, secret.read_bytes(), folder.authority.read_bytes())
        raise InputError(
            f"No server runs here for {folder.path}. Submit on the server's own host, after "
            f"starting it with: fl-robust deploy server {folder.path}"
        )


def split_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT.

    >>> split_address("fl.example.org:9443"), split_address("[::1]:443")
    (('fl.example.org', 9443), ('::1', 443))
    """
    match = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([a-zA-Z\d][a-zA-Z\d._-]*)):(\d{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536 or (match[1] or match[2]) in ("0.0.0.0", "::"):
        raise InputError(
            f"{address!r} is not an address at which the sites can reach the server. "
            "Write HOST:PORT, as in fl.example.org:9443."
        )
    return match[1] or match[2], int(match[3])


def create(root: Path, address: str, sites: Sequence[str]) -> list[SiteFolder]:
    """Make a federation in `root`, or add `sites` to the one there. No key is ever replaced."""
    host, _ = split_address(address)
    server = ServerFolder(root.absolute() / "server")
    exists = server.certificate.exists()
    if exists and server.address != address:
        raise InputError(f"{root} holds the federation at {server.address}. Choose another folder.")
    taken = {path.stem.casefold() for path in server.path.glob("sites/*.pub")}
    for name in sites:
        if not re.fullmatch(r"\w[\w .-]{0,62}(?<![ .])", name):
            raise InputError(f"{name!r} cannot name a site's folder. Use letters, digits and - _ .")
        if name.casefold() in taken or (root / "sites" / name).exists():
            raise InputError(f"There already is a site {name!r}. Name each new site once.")
        taken.add(name.casefold())
    if not exists:
        authority, certificate = _certificates(host)
        _make_folder(server, address, authority)
        (server.path / "sites").mkdir(exist_ok=True)
        write_private(server.certificate, certificate)
    folders = [SiteFolder(root.absolute() / "sites" / name) for name in sites]
    for name, folder in zip(sites, folders, strict=True):
        key = ec.generate_private_key(ec.SECP384R1())
        _make_folder(folder, address, server.authority.read_bytes())
        write_private(folder.key, _private_bytes(key, PrivateFormat.OpenSSH))
        public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        (server.path / "sites" / f"{name}.pub").write_bytes(public + b"\n")
    return folders


def new_secret(path: Path) -> bytes:
    path.unlink(missing_ok=True)
    write_private(path, secret := secrets.token_bytes(32))
    return secret


def write_private(path: Path, content: bytes) -> None:
    """Write a new file that only its owner can read, even while it is being written."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _make_folder(folder: _Folder, address: str, authority: bytes) -> None:
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.authority.write_bytes(authority)
    (folder.path / SETTINGS).write_text(tomli_w.dumps({"address": address}), "utf-8")


def _private_bytes(key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> bytes:
    return key.private_bytes(Encoding.PEM, form, serialization.NoEncryption())


def _certificates(host: str) -> tuple[bytes, bytes]:
    """Return a CA's certificate, and the server's with its key. The CA's key is discarded."""
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string("CN=fl-robust federation")
    now = datetime.datetime.now(datetime.UTC)

    def sign(name: x509.Name, own: ec.EllipticCurvePrivateKey, use: x509.ExtensionType) -> bytes:
        public, period = own.public_key(), (now - datetime.timedelta(days=1), now + _VALID)
        builder = x509.CertificateBuilder(
            issuer, name, public, x509.random_serial_number(), *period
        )
        for extension, critical in (
            (x509.BasicConstraints(ca=own is signer, path_length=None), True),
            (x509.SubjectKeyIdentifier.from_public_key(public), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
            (use, own is signer),
        ):
            builder = builder.add_extension(extension, critical)
        return builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    hosts = x509.SubjectAlternativeName(map(_general_name, dict.fromkeys([host, LOOPBACK])))
    server = sign(x509.Name.from_rfc4514_string("CN=fl-robust server"), key, hosts)
    private = _private_bytes(key, PrivateFormat.PKCS8)
    return sign(issuer, signer, signs_certificates), server + private


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
