import torch
from torchvision import ops

from houghnet.models.heads.keypoints import BottomUpKeypoints, JointMaps, RegionKeypoints
from houghnet.models.heads.temporal import TemporalHead
from houghnet.models.ops.decoding import SUPPRESSED, fast_nms, find_peaks
from houghnet.models.ops.roi_align import roi_align

CHANNELS = (4, 4, 4)


def test_peaks_are_local_maxima_over_all_classes():
    votes = torch.zeros(1, 2, 4, 6) - 9
    votes[0, 0, 1, 1], votes[0, 0, 1, 2], votes[0, 1, 1, 2], votes[0, 0, 3, 5] = 5, 4, 3, 1
    boxes = torch.arange(24.0)[None, :, None].expand(1, 24, 4)
    peaks = find_peaks(votes, torch.tensor([-1.0, 0.0]), boxes, 3)
    assert peaks.cells.tolist() == [[7, 8, 23]]
    assert peaks.labels.tolist() == [[0, 1, 0]]
    assert peaks.logits.tolist() == [[4, 3, 0]]
    assert peaks.boxes[0, :, 0].tolist() == [7, 8, 23]


def test_a_second_peak_on_one_object_is_dropped_but_not_another_class():
    votes = torch.zeros(1, 2, 1, 5) - 9
    votes[0, 0, 0, 0], votes[0, 0, 0, 3], votes[0, 1, 0, 0] = 5, 4, 3
    boxes = torch.tensor([0.0, 0, 50, 50]).expand(1, 5, 4)
    kept = fast_nms(find_peaks(votes, torch.zeros(2), boxes, 3))
    assert kept.priors.tolist() == [[0, SUPPRESSED, 0]]


def test_crop_is_roi_align_when_it_enlarges():
    maps = torch.randn(3, 12, 17, generator=torch.Generator().manual_seed(0))
    frames = torch.tensor([[9.0, 13.5, 60.2, 70.0], [40.0, 8.0, 101.0, 30.0]])
    expected = ops.roi_align(maps[None], [frames], (10, 9), 1 / 8, sampling_ratio=1, aligned=True)
    torch.testing.assert_close(roi_align(maps, frames, 8, (10, 9)), expected, atol=1e-5, rtol=0)


def test_a_joint_lies_between_the_cells_that_share_its_heat():
    votes = torch.zeros(1, 1, 32, 24) - 20
    votes[0, 0, 4, 6:8] = 5
    maps = JointMaps(votes, votes, torch.tensor([[100.0, 200, 148, 264]]))
    joints = RegionKeypoints(CHANNELS, 1).locate(maps, maps.frames)
    torch.testing.assert_close(joints.points, torch.tensor([[[114.0, 209]]]))


def test_bottom_up_grouping_snaps_only_to_near_peaks_inside_the_box():
    votes = torch.zeros(1, 1, 20, 40) - 20
    votes[0, 0, 5, 5] = votes[0, 0, 5, 20] = 9  # peaks at (44, 44) and (164, 44)
    boxes = torch.tensor(
        [[0.0, 0, 100, 100], [100, 0, 200, 100], [170, 0, 270, 100], [0, 0, 100, 150]]
    )
    guesses = torch.tensor([[50.0, 50], [150, 40], [175, 44], [50, 140]])[:, None]
    maps = JointMaps(votes, votes, torch.tensor([[0.0, 0, 320, 160]]), guesses)
    joints = BottomUpKeypoints(CHANNELS, 1).locate(maps, boxes)
    expected = torch.tensor([[44.0, 44], [164, 44], [175, 44], [50, 140]])
    torch.testing.assert_close(joints.points[:, 0], expected)
    assert joints.votes[:, 0].tolist() == [9, 9, -20, -20]


def test_a_frame_that_equals_the_reference_casts_no_vote():
    head = TemporalHead(4, 3)
    torch.nn.init.normal_(head.voting.evidence.weight)
    frame = torch.rand(1, 4, 6, 8)
    assert not head([frame], [frame[:, None]])[1].any()
    assert head([frame], [frame[:, None].flip(-1)])[1].any()
