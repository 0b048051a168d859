"""An HTTP server on 127.0.0.1, for the stand-ins and proxies of stores."""

import http.server
import threading


class LocalServer(http.server.ThreadingHTTPServer):
    """Serves on a thread from `start` until its `with` block ends."""

    request_queue_size = 256

    def __init__(self, handler, port=0):
        super().__init__(("127.0.0.1", port), handler)
        self.port = self.server_address[1]

    def start(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """A client may drop its connections, or be killed."""

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)
