# mmdet's stock Mask2Former, shrunk by config alone so that a CPU can train it.
# The data is read from $COCO_ROOT: annotations/instances_train2017.json and train2017/.
_base_ = ["mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py"]

size = (128, 128)
width = 64
attention = dict(embed_dims=width, num_heads=4)
feedforward = dict(embed_dims=width, feedforward_channels=128)

model = dict(
    data_preprocessor=dict(batch_augments=[dict(type="BatchFixedSizePad", size=size, pad_mask=True)]),
    backbone=dict(
        depth=18,
        frozen_stages=-1,
        norm_cfg=dict(type="BN", requires_grad=True),
        norm_eval=False,
        init_cfg=None,
    ),
    panoptic_head=dict(
        in_channels=[64, 128, 256, 512],
        feat_channels=width,
        out_channels=width,
        num_queries=40,
        pixel_decoder=dict(
            encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=feedforward)),
            positional_encoding=dict(num_feats=width // 2),
        ),
        positional_encoding=dict(num_feats=width // 2),
        transformer_decoder=dict(
            num_layers=2,
            layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=feedforward),
        ),
    ),
)

train_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        data_root="{{$COCO_ROOT:data/coco/}}",
        pipeline=[
            dict(type="LoadImageFromFile", to_float32=True),
            dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="Resize", scale=size, keep_ratio=True),
            dict(type="FilterAnnotations", min_gt_bbox_wh=(1e-5, 1e-5), by_mask=True),
            dict(type="PackDetInputs"),
        ],
    ),
)
val_cfg = val_dataloader = val_evaluator = test_cfg = test_dataloader = test_evaluator = None
custom_hooks = [dict(type="CheckInvalidLossHook", interval=1)]
