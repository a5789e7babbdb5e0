"""Interactive figures, with a static image for viewers that have no running kernel."""

import io
import math
from base64 import b64encode
from collections.abc import Callable

import ipywidgets
import matplotlib.pyplot as plt
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from hyperdn_lib.study.display import LIVE_RUN, add_caption

CAPTION = f"{LIVE_RUN}: 1 input, at the values of the controls"
NO_KERNEL_TEXT = "Run this cell to move its controls."
# In a reopened notebook the controls' model no longer exists, and JupyterLab shows an error in their output, to which
# it adds the class `jupyter-widgets`. This style sheet replaces that error in the output that follows it.
STALE_OUTPUT = ".jp-OutputArea-child:has(.hyperdn-controls) + .jp-OutputArea-child > .jupyter-widgets"
STALE_CONTROLS_STYLE = f"""<style class="hyperdn-controls">
{STALE_OUTPUT} {{ visibility: hidden }}
{STALE_OUTPUT}::before {{ visibility: visible; content: "{NO_KERNEL_TEXT}" }}
</style>"""


def make_log_slider(low: float, start: float, high: float) -> ipywidgets.FloatLogSlider:
    """Return a logarithmic slider from `low` to `high`, with the value `start`."""
    bounds = {"min": math.log10(low), "max": math.log10(high)}
    return ipywidgets.FloatLogSlider(start, **bounds, step=(bounds["max"] - bounds["min"]) / 40, readout_format=".3g")


def show_interactive(draw_figure: Callable[..., Figure], **controls: tuple[float, float, float] | list[str]) -> None:
    """Redraw `draw_figure(**values)` when a control changes. Each is (minimum, initial, maximum) or a list.

    The image is an ordinary output below the controls, so a saved notebook shows it without a kernel.
    """
    widgets, image_output = {}, DisplayHandle()
    for name, spec in controls.items():
        widgets[name] = ipywidgets.Dropdown(options=spec) if isinstance(spec, list) else make_log_slider(*spec)
        widgets[name].description = name

    def render_image() -> dict[str, str]:
        figure, buffer = draw_figure(**{name: control.value for name, control in widgets.items()}), io.BytesIO()
        plt.close(figure)  # otherwise the notebook also displays it
        add_caption(figure, CAPTION).savefig(buffer, format="png", dpi=90, pil_kwargs={"compress_level": 1})
        return {"image/png": b64encode(buffer.getvalue()).decode(), "text/plain": CAPTION}

    image = render_image()
    for control in widgets.values():
        control.observe(lambda change: image_output.update(render_image(), raw=True), "value")
    view = ipywidgets.VBox(list(widgets.values()))._repr_mimebundle_()
    display({"text/html": STALE_CONTROLS_STYLE}, raw=True)
    display(view | {"text/plain": NO_KERNEL_TEXT}, raw=True)
    image_output.display(image, raw=True)
