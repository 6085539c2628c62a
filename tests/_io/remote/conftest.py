from remote.fixtures import azurite, bucket, moto, seaweedfs, site, web  # noqa: F401
