"""Repair dead pixels in each frame of a lossless video: video.py INPUT OUTPUT.avi"""

import sys

import cv2

import maxmorph as mm

source, destination = sys.argv[1:]
net = mm.load("pepper")
reader = cv2.VideoCapture(source)
has_frame, frame = reader.read()
if not has_frame:
    sys.exit(f"{source}: no video")

height, width, _ = frame.shape
lossless, rate = cv2.VideoWriter.fourcc(*"FFV1"), reader.get(cv2.CAP_PROP_FPS)
writer = cv2.VideoWriter(destination, lossless, rate, (width, height))
if not writer.isOpened():
    sys.exit(f"{destination}: cannot be written")

restored = frame.copy()
while has_frame:  # the same two frames serve throughout
    net(frame, out=restored)
    writer.write(restored)
    has_frame, frame = reader.read(frame)
writer.release()
