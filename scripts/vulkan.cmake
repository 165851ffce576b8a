# Lets llama.cpp's Vulkan back end compile with headers older than 1.3.272, such as Debian 12's.
if (GGML_VULKAN)
    find_package(Vulkan REQUIRED)
    file(STRINGS "${Vulkan_INCLUDE_DIR}/vulkan/vulkan_core.h" layer_settings REGEX "VK_EXT_layer_settings")
    if (NOT layer_settings)
        set(is_back_end "$<STREQUAL:$<TARGET_PROPERTY:NAME>,ggml-vulkan>")
        add_compile_options("$<${is_back_end}:-include${CMAKE_CURRENT_LIST_DIR}/vulkan_layer_settings.h>")
    endif()
endif()
