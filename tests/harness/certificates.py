"""A self-signed TLS certificate for 127.0.0.1."""

import subprocess

from tests.harness.processes import find_program


def create_certificate(directory):
    """Return the paths of the certificate and of its key."""
    certificate_path = directory / "certificate"
    key_path = directory / "key"
    command = [
        *(find_program("openssl"), "req", "-x509", "-nodes"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", key_path, "-out", certificate_path),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return certificate_path, key_path
