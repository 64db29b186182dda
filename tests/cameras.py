"""A network camera on loopback, whose frames show their own numbers."""

import base64
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
from PIL import Image

from tests.support import encoded

PASSWORD = "s3cret-word"
BITS, STRIP = 20, 16


def shown_number(pixels):
    """The number in a frame's bottom strip, where no label is drawn."""
    cells = np.array_split(pixels[-STRIP:], BITS, axis=1)
    return sum(int(np.median(cell) > 127) << bit for bit, cell in enumerate(cells))


class Camera:
    """Serves /mjpeg, and H.264 at /mpegts. It can be started again, at the same address."""

    def __init__(self, pictures, rate=25):
        self.pictures, self.rate, self.port = pictures, rate, 0
        self.began = time.monotonic()

    def address(self, path="mjpeg", password=PASSWORD):
        return f"http://admin:{password}@127.0.0.1:{self.port}/{path}"

    def age(self, number):
        """The seconds since frame `number` was taken."""
        return time.monotonic() - self.began - number / self.rate

    def newest(self):
        return int(self.age(0) * self.rate)

    def frames(self):
        """Each as it is taken, until the server stops."""
        stopped, number = self.stopped, self.newest()
        while not stopped.wait(max(0, -self.age(number))):
            pixels = np.array(self.pictures[number % len(self.pictures)])
            bits = np.arange(pixels.shape[1]) * BITS // pixels.shape[1]
            pixels[-STRIP:] = 255 * (number >> bits & 1)[:, None]
            yield pixels
            number += 1

    def __enter__(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self.server.camera, self.port, self.stopped = (
            self,
            self.server.server_port,
            threading.Event(),
        )
        threading.Thread(target=self.server.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()
        self.stopped.set()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        login = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {login}":
            self.answer(401, "WWW-Authenticate", 'Basic realm="camera"')
            return
        with suppress(OSError, av.FFmpegError):  # the client has left
            if self.path == "/mjpeg":
                self.mjpeg()
            elif self.path == "/mpegts":
                self.mpegts()
            else:
                self.answer(200, "Content-Length", "17")
                self.wfile.write(b"<h1>Settings</h1>")

    def answer(self, status, *header):
        self.send_response(status)
        self.send_header(*header)
        self.end_headers()

    def mjpeg(self):
        self.answer(200, "Content-Type", "multipart/x-mixed-replace; boundary=frame")
        for pixels in self.server.camera.frames():
            jpeg = encoded(Image.fromarray(pixels), "JPEG")
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            self.wfile.write(head.encode() + jpeg + b"\r\n")

    def mpegts(self):
        self.answer(200, "Content-Type", "video/mp2t")
        camera = self.server.camera
        with av.open(self.wfile, "w", "mpegts", {"flush_packets": "1"}) as file:
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(camera.rate // 2)}
            video = file.add_stream("libx264", camera.rate, options)
            video.cctx.height, video.cctx.width, _ = np.shape(camera.pictures[0])
            for pixels in camera.frames():
                file.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))

    def log_message(self, *_):
        pass
