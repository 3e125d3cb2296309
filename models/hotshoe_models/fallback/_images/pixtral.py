"""The processor of Pixtral and Mistral 3. transformers' own cannot be imported without torchvision."""

from typing import Any

from transformers.processing_utils import MultiModalData, ProcessorMixin


class PixtralProcessor(ProcessorMixin):
    """Spells an image as rows of placeholders, each closed by a break, and the last by an end."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        super().__init__(image_processor, tokenizer)  # type: ignore[no-untyped-call]
        self.image_token = image_token
        self.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
        self._break = image_break_token
        self._end = image_end_token
        self._side = patch_size * spatial_merge_size
        image_processor.patch_size = {"height": self._side, "width": self._side}  # so that sizes are multiples of it

    def replace_image_token(self, image_inputs: Any, image_idx: int, **_: Any) -> str:
        rows, columns = (int(size) // self._side for size in image_inputs["image_sizes"][image_idx])
        return self._break.join([self.image_token * columns] * rows) + self._end

    def _get_num_multimodal_tokens(self, image_sizes: Any, **_: Any) -> MultiModalData:
        """Bound each image by the largest square."""
        side = self.image_processor.size["longest_edge"] // self._side + 1
        return MultiModalData(num_image_tokens=[side * side] * len(image_sizes))
