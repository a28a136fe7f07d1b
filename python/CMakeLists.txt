# The extension hocket._core. In nanobind's split mode, one build loads on Python 3.11 and later.
find_package(nanobind 3 CONFIG REQUIRED HINTS ${python_path} PATH_SUFFIXES nanobind/cmake)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11 NOMINSIZE NB_SUPPRESS_WARNINGS
                    ${sources})
target_link_libraries(_core PRIVATE hocket_export hocket_triton)

# Type checkers see the fields of a dataclass only where its source lists them.
set(table ${PROJECT_SOURCE_DIR}/include/hocket/schedule.def)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(STRINGS ${table} fields REGEX "^HOCKET_SCHEDULE_FIELD")
list(TRANSFORM fields REPLACE "^[A-Z_]+\\(([a-z]+), ([a-z0-9_]+),.*" "        \\2: \\1 | None = None")
list(JOIN fields "\n" fields)
set(patterns ${CMAKE_CURRENT_BINARY_DIR}/patterns.txt)
file(CONFIGURE OUTPUT ${patterns} CONTENT [[
TritonLauncher.__call__$:
    def __call__(self, *arguments: object) -> None: ...
ScheduleFields$:
    \from dataclasses import dataclass
    @dataclass(frozen=True, kw_only=True)
    class ScheduleFields:
${fields}
]])
nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> PATTERN_FILE ${patterns}
                  DEPENDS _core)

install(TARGETS _core LIBRARY DESTINATION hocket)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION hocket)
