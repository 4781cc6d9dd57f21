from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Travels between processes as JSON, with NaN and infinity intact."""

    model_config = ConfigDict(ser_json_inf_nan="constants", defer_build=True)
