"""Set TFDSR_SCREENSHOTS to a directory to save a screenshot of each workflow."""

import copy
import itertools
import json

import pytest

from scripts.comfyui.server import PACK_DIRECTORY_NAME
from scripts.workflows.schema import find_node_id, workflow_to_prompt
from tests.browser.page_actions import (
    click_widget,
    close_dialogs,
    evaluate_on_node,
    get_status,
    open_template,
    press_run,
    save_screenshot,
    wait_for_node,
)
from tests.helpers.images import FIXTURES, load_sample, make_cutout
from tests.helpers.workflows import REQUIRED_NODES, TEMPLATES, get_verdict, read_output_image
from tfdsr.image.ops import tensor_to_pil

LIST_NODES_JS = """() => app.graph.nodes.map(node => ({
    type: node.type, known: node.type in LiteGraph.registered_node_types,
    box: [node.pos[0], node.pos[1] - 30, node.pos[0] + node.size[0], node.pos[1] + node.size[1]],
}))"""


def get_prompt_inputs(page):
    """Return the inputs that the front end would send, except its preview widgets."""
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    return {
        key: {
            name: value for name, value in node["inputs"].items() if not name.startswith("preview")
        }
        for key, node in prompt.items()
    }


def assert_workflow_loaded(page, server, workflow):
    expected = workflow_to_prompt(workflow, server.request("/object_info"))
    assert get_prompt_inputs(page) == {key: node["inputs"] for key, node in expected.items()}


def assert_no_overlap(page):
    for first, second in itertools.combinations(page.evaluate(LIST_NODES_JS), 2):
        a = first["box"]
        b = second["box"]
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1], (first, second)


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_opens_at_readable_scale(page, server, name):
    open_template(page, name)
    missing = {node["type"] for node in page.evaluate(LIST_NODES_JS) if not node["known"]}
    assert missing <= REQUIRED_NODES.get(name, set())
    if not missing:
        assert_workflow_loaded(page, server, TEMPLATES[name])
    assert_no_overlap(page)
    assert page.evaluate("app.canvas.ds.scale") > 0.6  # below about 0.55 no text is drawn
    for group in TEMPLATES[name]["groups"]:
        if group["title"] == "Internal nodes":
            continue
        left, top, width, height = group["bounding"]
        corners = page.evaluate(
            "corners => corners.map(corner => app.canvasPosToClientPos(corner))",
            [[left, top], [left + width, top + height]],
        )
        assert all(50 < x <= 1536 and 50 < y <= 730 for x, y in corners), group["title"]
    save_screenshot(page, name)


@pytest.mark.slow
def test_quickstart_runs_with_mouse_input(page, server):
    assert not any((server.base_directory / "input").glob("*.png"))
    open_template(page, "quickstart")
    prompt = workflow_to_prompt(TEMPLATES["quickstart"], server.request("/object_info"))
    outputs = press_run(page, server)
    saved = server.get_image_path(outputs[find_node_id(prompt, "Result")])
    for name in ("TFDSRFrequencyAnalyzer", "TFDSRTimestepController", "TFDSRSpectrumReport"):
        wait_for_node(page, name, "node.imgs?.[0]?.naturalWidth")
    assert get_status(page, "TFDSRModelPatch").startswith("Last run, 10 steps")
    assert get_verdict(outputs, prompt).startswith("TFDSR on")
    assert_no_overlap(page)
    save_screenshot(page, "quickstart_run")

    upload_path = server.base_directory / "my cutout.png"
    tensor_to_pil(
        make_cutout(load_sample("cat")[..., 60:170:2, 120:270:2], hidden_color=0)[0]
    ).save(upload_path)
    with page.expect_response("**/upload/image"), page.expect_file_chooser() as chooser:
        click_widget(page, "Picture", "upload")
        chooser.value.set_files(upload_path)
    wait_for_node(page, "Picture", "node.widgets[0].value == 'my cutout.png'")
    result = read_output_image(server, press_run(page, server)[find_node_id(prompt, "Result")])
    assert result.shape == (1, 4, 220, 300)
    save_screenshot(page, "quickstart_upload")

    click_widget(page, "TFDSRModelPatch", "low_gain")
    page.locator(".graphdialog input").fill("-0.5")
    page.keyboard.press("Enter")
    changed = read_output_image(server, press_run(page, server)[find_node_id(prompt, "Result")])
    assert (changed - result).abs().mean() > 1 / 255
    save_screenshot(page, "quickstart_low_gain")

    page.evaluate("app.graph.clear()")
    page.set_input_files("#comfy-file-input", saved)
    page.wait_for_function("app.graph.nodes.length > 0")
    assert_workflow_loaded(page, server, TEMPLATES["quickstart"])


def set_widget_values(page, **values):
    page.evaluate(
        "values => app.graph.nodes.flatMap(n => n.widgets ?? [])"
        ".forEach(w => w.value = values[w.name] ?? w.value)",
        values,
    )


@pytest.fixture
def uploaded_images(server):
    tensor_to_pil(load_sample(side=96)[0]).save(server.base_directory / "input" / "high_res.jpg")
    tensor_to_pil(load_sample(side=32)[0]).save(server.base_directory / "input" / "low_res.jpg")


def test_controller_plot_survives_reload_and_clears_on_bypass(page, server, uploaded_images):
    open_template(page, "analyze")
    set_widget_values(page, photo="low_res.jpg")
    press_run(page, server)
    for name in ("TFDSRFrequencyAnalyzer", "TFDSRTimestepController", "PreviewImage"):
        wait_for_node(page, name, "node.imgs?.[0]?.naturalWidth")
    # The front end loads a preview only once its node is in view.
    wait_for_node(page, "TFDSRSpectrumReport", "app.nodeOutputs[node.id]?.images?.length")
    assert_no_overlap(page)
    save_screenshot(page, "analyze_run")
    page.reload()
    page.wait_for_function("window.app?.graph?.nodes.length > 0")
    wait_for_node(page, "TFDSRTimestepController", "node?.imgs?.[0]?.naturalWidth")
    save_screenshot(page, "analyze_reloaded")
    close_dialogs(page)
    page.mouse.click(
        *evaluate_on_node(
            page,
            "TFDSRTimestepController",
            "app.canvasPosToClientPos([node.pos[0] + 150, node.pos[1] - 15])",
        )
    )
    page.keyboard.press("Control+b")
    press_run(page, server)
    wait_for_node(page, "TFDSRTimestepController", "node.mode == 4 && !node.imgs?.length")


@pytest.mark.parametrize(
    ("name", "node", "button", "replacement_type"),
    [
        ("tune", "TFDSRTuner", "Keep as Model Patch", "TFDSRModelPatch"),
        ("train_apem", "TFDSRTrainAPEM", "Keep as Load APEM", "TFDSRLoadAPEM"),
    ],
)
def test_keep_button_replaces_node_with_same_result(
    page, server, uploaded_images, name, node, button, replacement_type
):
    open_template(page, name)
    set_widget_values(page, steps=2, budget=3, largest_size=96, width=32, height=32)
    evaluate_on_node(
        page, "A picture to try it on", "node && (node.widgets[0].value = 'high_res.jpg')"
    )
    page.evaluate(
        "window.statusTexts = [];"
        "app.api.addEventListener('tfdsr.status', event => statusTexts.push(event.detail.text))"
    )
    prompt = workflow_to_prompt(TEMPLATES[name], server.request("/object_info"))
    before = read_output_image(server, press_run(page, server)[find_node_id(prompt, "Result")])
    assert any(
        text.startswith(("Trial 2 of 3", "Step 1 of 2, loss"))
        for text in page.evaluate("statusTexts")
    )
    save_screenshot(page, f"{name}_run")
    click_widget(page, node, button)
    wait_for_node(page, node, "node.mode == 2")
    has_valid_combos_js = "node.widgets.every(w => w.options?.values?.includes(w.value) ?? true)"
    assert evaluate_on_node(page, replacement_type, has_valid_combos_js)
    prompt_types = {
        prompt_node["class_type"]
        for prompt_node in page.evaluate(
            "async () => Object.values((await app.graphToPrompt()).output)"
        )
    }
    assert replacement_type in prompt_types
    assert node not in prompt_types
    assert read_output_image(server, press_run(page, server)[find_node_id(prompt, "Result")]).equal(
        before
    )
    save_screenshot(page, f"{name}_replaced")


def test_keep_button_copies_tuned_mask(page):
    """The mask is not Model Patch's default, so only the Tuner's output can supply it."""
    close_dialogs(page)
    page.evaluate(
        """() => {
            app.graph.clear();
            const tuner = LiteGraph.createNode("TFDSRTuner");
            app.graph.add(tuner);
            const replacement = { type: "TFDSRModelPatch", widgets: { mask: "published" } };
            const output = { tfdsr_status: [""], tfdsr_keep: [replacement] };
            const node = String(tuner.id);
            app.api.dispatchCustomEvent("executed", { node, display_node: node, output });
            return tuner.widgets.find(({ name }) => name == "Keep as Model Patch").callback();
        }"""
    )
    mask = evaluate_on_node(
        page, "TFDSRModelPatch", "node.widgets.find(w => w.name == 'mask').value"
    )
    assert mask == "published"


def test_new_nodes_have_initial_size_and_fixed_seed(page):
    for node_type in ("TFDSRTuner", "TFDSRTrainAPEM", "TFDSRFrequencyAnalyzer"):
        width, control = page.evaluate(
            "type => (n => [n.size[0], n.widgets.find(w => w.name == 'control_after_generate').value])"
            "(LiteGraph.createNode(type))",
            node_type,
        )
        assert (width > 400, control) == (True, "fixed")


def test_first_release_workflow_restores_widget_values(page):
    saved = json.loads((FIXTURES / "saved_workflow.json").read_text())
    page.evaluate("workflow => app.loadGraphData(workflow)", saved)
    prompt_inputs = get_prompt_inputs(page)
    for key, inputs in json.loads((FIXTURES / "saved_workflow_inputs.json").read_text()).items():
        assert inputs.items() <= prompt_inputs[key].items()


def test_workflow_without_painted_mask_widget_loads_with_empty_mask(page):
    saved = copy.deepcopy(TEMPLATES["upscale"])
    saved["nodes"][0]["widgets_values"] = ["cat", "image"]  # the second is the upload button's
    page.evaluate("workflow => app.loadGraphData(workflow)", saved)
    assert get_prompt_inputs(page)["1"] == {"photo": "cat", "image": ""}


def test_help_page_loads_image_when_pack_directory_has_dot(page):
    assert "." in PACK_DIRECTORY_NAME
    open_template(page, "quickstart")
    page.mouse.click(
        *evaluate_on_node(
            page,
            "TFDSRModelPatch",
            "app.canvasPosToClientPos([node.pos[0] + 200, node.pos[1] - 15])",
        )
    )
    page.get_by_test_id("info-button").click()
    page.get_by_text("If you see").first.wait_for()
    page.wait_for_function("document.querySelector('img[src*=\"patch.jpg\"]')?.naturalWidth")
    save_screenshot(page, "help")
