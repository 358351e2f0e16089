// The dialog that sets a camera's ROI polygon and scale, saves frames, and resets its background model.

import { buildApiUrl, requestApi, startPolling } from "./api.js";
import { getElement, setImageBlob } from "./dom.js";
import { ShapeEditor } from "./editor.js";

const SAVED_FRAME_COUNT = 20;
const POLL_INTERVAL_MS = 1000;

export async function openSetupDialog(cameraName) {
  const setup = await requestApi("setup", { query: { camera: cameraName } });
  new SetupDialog(cameraName, setup).open();
}

class SetupDialog {
  #query;
  #setup; // a response of /api/setup
  #editor;

  constructor(cameraName, setup) {
    this.#query = { camera: cameraName };
    this.#editor = new ShapeEditor(getElement("editor"), setup.width, setup.height, () => this.#render());
    this.#loadSetup(setup);
  }

  open() {
    this.#bindEditorControls();
    this.#bindActions();
    setImageBlob(getElement("editor-image"), null);
    showMessage(this.#setup.width ? "" : "The camera has given no picture yet.");
    const dialog = getElement("setup-dialog");
    dialog.onclose = this.#startPolling();
    dialog.showModal();
  }

  #request(path, method = "GET", body = undefined) {
    return requestApi(path, { query: this.#query, method, body });
  }

  #loadSetup(setup) {
    this.#setup = setup;
    this.#editor.shapes = { roi: setup.outline ?? [], ruler: [] };
    this.#render();
  }

  #bindEditorControls() {
    getElement("draw-outline").onclick = () => this.#activateShape("roi");
    getElement("draw-scale").onclick = () => this.#activateShape("ruler");
    getElement("clear-outline").onclick = () => {
      this.#editor.shapes.roi = [];
      this.#activateShape("roi");
    };

    const hasCameraFile = this.#setup.has_camera_file;
    const lengthInput = getElement("length");
    lengthInput.value = "";
    lengthInput.oninput = () => this.#render();
    lengthInput.disabled = hasCameraFile;
    getElement("draw-scale").disabled = hasCameraFile;
    getElement("scale-help").textContent = hasCameraFile
      ? "This camera's scale comes from its camera file."
      : "Click both ends of something on the belt, such as its width, and type how long that is.";
  }

  #bindActions() {
    const saveFrames = () => this.#request("frames", "POST", { count: SAVED_FRAME_COUNT });
    bindAction("save-setup", () => this.#saveSetup(), "Saved. Measuring starts again in a few seconds.");
    bindAction("reset-setup", () => this.#resetSetup(), "The plant's file holds again.");
    bindAction("save-frames", saveFrames, `Saving ${SAVED_FRAME_COUNT} frames.`);
    bindAction("accept-view", () => this.#request("accept-view", "POST"), "This view is now the usual one.");
    getElement("save-setup").disabled = !this.#setup.width;
    getElement("frames-zip").href = buildApiUrl("frames.zip", this.#query);
  }

  #startPolling() {
    const fetchState = () => Promise.all([this.#request("picture.jpg"), this.#request("setup")]);
    const renderState = ([preview, setup]) => {
      if (preview) setImageBlob(getElement("editor-image"), preview);
      getElement("frames-zip").textContent = setup.saved_frames ? `Download ${setup.saved_frames}` : "";
    };
    return startPolling(fetchState, renderState, POLL_INTERVAL_MS);
  }

  #activateShape(shapeName) {
    this.#editor.activeShape = shapeName;
    this.#render();
  }

  /** Returns the scale that the ruler and its typed length define, or else the camera's current scale. */
  #getMmPerPixel() {
    const lengthPixels = this.#editor.getRulerLength();
    const lengthMm = getElement("length").valueAsNumber;
    return lengthPixels > 0 && lengthMm > 0 ? lengthMm / lengthPixels : this.#setup.mm_per_pixel;
  }

  #render() {
    this.#editor.render();
    getElement("draw-outline").ariaPressed = this.#editor.activeShape === "roi";
    getElement("draw-scale").ariaPressed = this.#editor.activeShape === "ruler";
    const mmPerPixel = this.#getMmPerPixel();
    getElement("scale").textContent = mmPerPixel ? `One pixel is ${mmPerPixel.toPrecision(4)} mm.` : "";
  }

  async #saveSetup() {
    const { roi, ruler } = this.#editor.shapes;
    const isRulerComplete = ruler.length === 2 && getElement("length").valueAsNumber > 0;
    if (ruler.length > 0 && !isRulerComplete) {
      throw new Error("the scale needs both ends of a length, and how long it is");
    }
    await this.#request("setup", "PUT", {
      width: this.#setup.width,
      height: this.#setup.height,
      outline: roi.length > 0 ? roi : null,
      mm_per_pixel: this.#getMmPerPixel(),
    });
  }

  async #resetSetup() {
    await this.#request("setup", "DELETE");
    this.#loadSetup(await this.#request("setup"));
  }
}

function showMessage(text) {
  getElement("setup-message").textContent = text;
}

/** Runs the async `action` when a button is clicked, and shows its outcome. */
function bindAction(buttonId, action, successMessage) {
  getElement(buttonId).onclick = async () => {
    try {
      await action();
      showMessage(successMessage);
    } catch (error) {
      showMessage(`That failed: ${error.message}.`);
    }
  };
}
