"""The informer's intake of reports, at the wire, for measuring a node service on its own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from bayplan.api.report.v1 import intake_pb2, intake_pb2_grpc
from bayplan.sandbox.pki import Authority
from testkit.processes import short_folder


class _Sink(intake_pb2_grpc.ReportIntakeServiceServicer):
    def SendReports(self, request_iterator, context):
        yield intake_pb2.SendReportsResponse()
        yield from (intake_pb2.SendReportsResponse() for each in request_iterator if each.last)


@contextmanager
def report_sink():
    """Gives the flags that have a service send its reports there, over TLS."""
    with short_folder() as folder, ThreadPoolExecutor(8) as threads:
        Authority(folder).issue("sink", hosts=["127.0.0.1"])
        pair = (folder / "sink.key").read_bytes(), (folder / "sink.crt").read_bytes()
        server = grpc.server(threads)
        intake_pb2_grpc.add_ReportIntakeServiceServicer_to_server(_Sink(), server)
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        server.start()
        try:
            yield [f"--informer-address=127.0.0.1:{port}", f"--informer-ca-file={folder}/ca.crt"]
        finally:
            server.stop(None).wait()
