// Audio worklet that posts the microphone's samples to recorder.js without processing them.

class CaptureProcessor extends AudioWorkletProcessor {
  process(inputs) {
    const samples = inputs[0][0];
    if (samples) this.port.postMessage(samples);
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);
