// Microphone capture to a WAV file. Browser voice processing and MediaRecorder's lossy codecs add artefacts that a
// detector could mistake for vocoder artefacts, so neither is used.

const RAW_AUDIO_CONSTRAINTS = {
  echoCancellation: false,
  noiseSuppression: false,
  autoGainControl: false,
  voiceIsolation: false,
};
const WAV_HEADER_BYTES = 44;
const WAV_MAX_BYTES = 2 ** 32 - 1;
const WAV_FORMAT_IEEE_FLOAT = 3;
const BYTES_PER_SAMPLE = 4;
const BLOCKS_PER_BLOB = 32; // 32 blocks of 128 samples last about 0.1 s.
const MICROPHONE_ERROR_MESSAGES = {
  NotAllowedError: "The browser is not allowed to use the microphone. Allow it for this page, and try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be read. Another program may be using it.",
};

// Starts recording, and returns a function that stops it and returns the WAV file.
// Calls `onProgress(elapsedSeconds, peakAmplitude)` about every 0.1 s, and `onEnded()` when the file would exceed
// `maxBytes` or the microphone is disconnected.
export async function startCapture(maxBytes, onProgress, onEnded) {
  const stream = await openMicrophone();
  const [track] = stream.getAudioTracks();
  let audioContext, captureNode;
  try {
    validateTrackSettings(track.getSettings());
    audioContext = new AudioContext({ sampleRate: track.getSettings().sampleRate });
    captureNode = await connectCaptureNode(audioContext, stream);
  } catch (error) {
    track.stop();
    throw error;
  }

  const maxDataBytes = Math.min(maxBytes, WAV_MAX_BYTES) - WAV_HEADER_BYTES;
  const blobs = [];
  let pendingBlocks = [];
  let dataBytes = 0;
  captureNode.port.onmessage = ({ data: block }) => {
    if (dataBytes + block.byteLength > maxDataBytes) {
      onEnded();
      return;
    }
    dataBytes += block.byteLength;
    pendingBlocks.push(block);
    if (pendingBlocks.length < BLOCKS_PER_BLOB) return;
    const elapsedSeconds = dataBytes / BYTES_PER_SAMPLE / audioContext.sampleRate;
    onProgress(elapsedSeconds, computePeakAmplitude(pendingBlocks));
    blobs.push(new Blob(pendingBlocks));
    pendingBlocks = [];
  };
  track.onended = onEnded;

  return function stopCapture() {
    captureNode.port.onmessage = null;
    track.onended = null;
    track.stop();
    audioContext.close();
    const timestamp = new Date().toISOString().slice(0, 19).replaceAll(":", "");
    const header = buildWavHeader(dataBytes, audioContext.sampleRate);
    return new File([header, ...blobs, ...pendingBlocks], `recording-${timestamp}Z.wav`, { type: "audio/wav" });
  };
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers allow recording only on localhost or over HTTPS.");
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: RAW_AUDIO_CONSTRAINTS });
  } catch (error) {
    throw new Error(MICROPHONE_ERROR_MESSAGES[error.name] ?? `The microphone cannot be used (${error.message}).`);
  }
}

function validateTrackSettings(settings) {
  const isProcessed = Object.keys(RAW_AUDIO_CONSTRAINTS).some((name) => settings[name]);
  if (isProcessed) {
    throw new Error(
      "This browser cannot turn off its voice processing. Record with another program, and choose the file.",
    );
  }
}

async function connectCaptureNode(audioContext, stream) {
  await audioContext.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
  const captureNode = new AudioWorkletNode(audioContext, "capture", { channelCount: 1, channelCountMode: "explicit" });
  audioContext.createMediaStreamSource(stream).connect(captureNode);
  captureNode.connect(audioContext.destination); // The node outputs silence, so nothing is played back.
  return captureNode;
}

function computePeakAmplitude(blocks) {
  const blockPeaks = blocks.map((block) => Math.max(...block.map(Math.abs)));
  return Math.max(...blockPeaks);
}

// Returns the header for mono float32 samples, the native format of the Web Audio API.
function buildWavHeader(dataBytes, samplingRate) {
  const header = new DataView(new ArrayBuffer(WAV_HEADER_BYTES));
  const littleEndian = true;
  writeAscii(header, 0, "RIFF");
  header.setUint32(4, WAV_HEADER_BYTES - 8 + dataBytes, littleEndian); // RIFF chunk size
  writeAscii(header, 8, "WAVEfmt ");
  header.setUint32(16, 16, littleEndian); // fmt chunk size
  header.setUint16(20, WAV_FORMAT_IEEE_FLOAT, littleEndian);
  header.setUint16(22, 1, littleEndian); // channel count
  header.setUint32(24, samplingRate, littleEndian);
  header.setUint32(28, BYTES_PER_SAMPLE * samplingRate, littleEndian); // byte rate
  header.setUint16(32, BYTES_PER_SAMPLE, littleEndian); // block alignment
  header.setUint16(34, 8 * BYTES_PER_SAMPLE, littleEndian); // bit depth
  writeAscii(header, 36, "data");
  header.setUint32(40, dataBytes, littleEndian);
  return header;
}

function writeAscii(dataView, offset, text) {
  new Uint8Array(dataView.buffer).set(new TextEncoder().encode(text), offset);
}
