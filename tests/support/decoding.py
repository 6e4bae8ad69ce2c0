from policy_broker_client.stubs.communicator_objects.views_pb2 import Columns, Rows
from support.playing import step_bytes


def decode(decoder, records):
    """Runs plain records through the views, as the broker does."""
    request = step_bytes({"B": records})
    (rows,), (columns,) = (view.FromString(request).output.step.behaviors for view in (Rows, Columns))
    return decoder.decode(rows.agents.records, columns.agents.records.observations)
