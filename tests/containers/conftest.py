from engine import client, image, network  # noqa: F401 (fixtures)
