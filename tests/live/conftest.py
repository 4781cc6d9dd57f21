from engine import client, image, network  # noqa: F401
from live_jobs import jobs  # noqa: F401
