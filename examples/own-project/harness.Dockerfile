# For GPUs, start from distributed-harness:cuda, and copy `ulimits` and `deploy` from the harness's compose.yaml.
FROM distributed-harness:cpu
COPY requirements.txt *.whl /opt/project/
RUN cd /opt/project && python3 -m pip install --no-cache-dir --break-system-packages -r requirements.txt
