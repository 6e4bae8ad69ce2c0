"""A certificate for 127.0.0.1, its issuer, and an issuer that has nothing to do with it."""

from types import SimpleNamespace

import trustme


def write_certificates(folder):
    files = SimpleNamespace(**{name: folder / f"{name}.pem" for name in ("issuer", "other_issuer", "chain", "key")})
    issuer = trustme.CA()
    issuer.cert_pem.write_to_path(files.issuer)
    trustme.CA().cert_pem.write_to_path(files.other_issuer)
    certificate = issuer.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(files.chain)
    certificate.private_key_pem.write_to_path(files.key)
    return files
