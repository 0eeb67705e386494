"""The Python client of the API.

job = Client("http://127.0.0.1:8000").submit("sample", attributes=["Tense"])
print(job.wait())
"""

from service.client.client import Client
from service.client.connection import ServiceError
from service.client.jobs import JobFailedError, RemoteJob

__all__ = ["Client", "JobFailedError", "RemoteJob", "ServiceError"]
