"""torch.export keeps global state."""

import threading

ONE_TRACE_AT_A_TIME = threading.Lock()
