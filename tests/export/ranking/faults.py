"""Faults that no near tie explains. Each changes one list of detections in place: its boxes, scores and labels."""


def shifted_box(boxes, scores, labels):
    boxes[1] += 0.1 * abs(boxes).mean()


def wrong_label(boxes, scores, labels):
    labels[1] += 1


def lost_object(boxes, scores, labels):
    """The rest move up, and the list ends in padding."""
    for rows in (boxes, scores, labels):
        rows[1:-1] = rows[2:].copy()
        rows[-1] = 0


def duplicated_row(boxes, scores, labels):
    for rows in (boxes, scores, labels):
        rows[2] = rows[1]


def wrong_order(boxes, scores, labels):
    for rows in (boxes, scores, labels):
        rows[[0, 12]] = rows[[12, 0]]


def boxes_out_of_step(boxes, scores, labels):
    """The boxes change places without their scores."""
    boxes[:4] = boxes[3::-1].copy()


FAULTS = [shifted_box, wrong_label, lost_object, duplicated_row, wrong_order, boxes_out_of_step]
