"""X.509 certificates made by the `openssl` program."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from service_helpers import require_program


class KeyPair(NamedTuple):
    certificate: Path
    key: Path


def run_openssl(*arguments):
    subprocess.run([require_program("openssl"), *map(str, arguments)], check=True, capture_output=True)


def create_key_pair(directory, common_name, alternative_names=None, issuer=None):
    """Create a certificate that is self-signed, or signed by the `KeyPair` `issuer`.

    As in Mosquitto's manual, a self-signed one is a CA without the keyUsage extension.
    """
    pair = KeyPair(directory / f"{common_name}.crt", directory / f"{common_name}.key")
    arguments = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={common_name}"]
    if alternative_names:
        arguments += ["-addext", f"subjectAltName={alternative_names}"]
    if issuer:
        arguments += ["-CA", issuer.certificate, "-CAkey", issuer.key, "-addext", "basicConstraints=CA:FALSE"]
    run_openssl(*arguments, "-out", pair.certificate, "-keyout", pair.key)
    return pair


def write_encrypted_key(path):
    """Return the path of a copy of a key that has a passphrase."""
    encrypted_path = path.with_suffix(".encrypted")
    run_openssl("pkey", "-in", path, "-aes128", "-passout", "pass:passphrase", "-out", encrypted_path)
    return encrypted_path
