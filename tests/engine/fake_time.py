"""A stand-in for the module `time`, in which time passes only when a test says so."""


class FakeTime:
    def __init__(self):
        self.seconds = 0.0

    def monotonic(self):
        return self.seconds

    def thread_time(self):
        return self.seconds
