"""What lets the tests into their own servers. Only tests/e2e/test_owner.py goes without."""

TOKEN = "the-token-of-the-tests"
PASSWORD = "100% the tests' own"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
SECRETS = {
    "DIMPROBE_TOKEN": TOKEN,
    "DIMPROBE_MLFLOW_PASSWORD": PASSWORD,
    "MLFLOW_TRACKING_USERNAME": "dimprobe",
    "MLFLOW_TRACKING_PASSWORD": PASSWORD,
}
