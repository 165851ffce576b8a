"""The container's health check. Standard library only."""

import http.client
import os
import ssl
import sys

port = int(os.environ.get("HEARTHD_PORT", "8080"))
connection = http.client.HTTPConnection("localhost", port, timeout=10)
if os.environ.get("HEARTHD_TLS_CERT") and not os.environ.get("HEARTHD_HTTPS_PORT"):
    # The certificate is for another name than this, and nothing secret is sent.
    connection = http.client.HTTPSConnection(
        "localhost", port, timeout=10, context=ssl._create_unverified_context()
    )
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
