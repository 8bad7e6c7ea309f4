"""The certificate that a deployment makes for the informer."""

import ssl

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID
from cryptography.x509.verification import PolicyBuilder, Store

from bayplan.informer.provision import new_certificate

HOST = "bayplan-informer.bayplan-system.svc"


def test_the_certificate_serves_its_host_under_its_own_authority_and_names_no_client(tmp_path):
    made = new_certificate(HOST)
    authority, own = (x509.load_pem_x509_certificate(made[n]) for n in ("ca.crt", "tls.crt"))
    verifier = PolicyBuilder().store(Store([authority])).build_server_verifier(x509.DNSName(HOST))
    assert verifier.verify(own, []) == [own, authority]
    purposes = own.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    assert list(purposes) == [ExtendedKeyUsageOID.SERVER_AUTH]
    (pair := tmp_path / "pair.pem").write_bytes(made["tls.crt"] + made["tls.key"])
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(pair)
