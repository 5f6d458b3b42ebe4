import os
import uuid

import fsspec
import pytest

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")


@pytest.fixture(scope="module")
def s3():
    """An S3 server on this machine, which every `s3://` path of the module goes to."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)  # for boto3, which TensorBoard uses
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"})
        yield fsspec.filesystem("s3")
        server.stop()


@pytest.fixture(params=["local", "memory", "s3"])
def place(request, tmp_path):
    """A new folder with glob characters in its path, on each kind of file system."""
    root = str(tmp_path)
    if request.param != "local":
        root = f"{request.param}://{uuid.uuid4().hex}"
    if request.param == "s3":
        request.getfixturevalue("s3").mkdir(root)
    return f"{root}/run[1]*"
