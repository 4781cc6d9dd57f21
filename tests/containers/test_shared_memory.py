import pytest
from training_script import script

pytestmark = pytest.mark.slow

LARGE_BATCHES = """
    sampler = DistributedSampler(features)
    padded = features[:, None].expand(-1, 100_000, -1)
    loader = DataLoader(TensorDataset(padded, labels), 12, sampler=sampler, num_workers=1)
"""


def test_too_little_shared_memory_is_named_with_its_remedy(client, image, network, tmp_path):
    (tmp_path / "train.py").write_text(script(data=LARGE_BATCHES, before="x = x[:, 0]"))
    container = client.containers.run(
        image,
        "check --checks replicas --timeout 20 train.py",
        network=network.name,
        volumes={str(tmp_path): {"bind": "/work"}},
        shm_size="1m",
        detach=True,
    )
    assert container.wait(timeout=600)["StatusCode"] == 1
    assert "--shm-size" in container.logs().decode()
