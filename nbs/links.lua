-- The project has no public address, so nbdev's links to it would be broken.
-- "source" links are dropped, and the README's links go to the notebooks.
-- nbdev also links the name of an internal class or function to its notebook, which has no page.
local function is_internal(target)
  local page = target:match("^/?(api/.*)%.html")
  if not page then
    return false
  end
  local notebook = io.open(quarto.project.directory .. "/" .. page .. ".ipynb")
  if notebook then
    notebook:close()
  end
  return notebook == nil
end

function Image(image)
  if quarto.doc.is_format("gfm") then
    image.src = "nbs/" .. image.src
  end
  return image
end

function Link(link)
  if is_internal(link.target) then
    return link.content
  end
  if link.target:match("^/?blob/") then
    return {}
  end
  if not quarto.doc.is_format("gfm") or link.target:match("^https?:") then
    return link
  end
  if link.target:match("%.html") then
    return link.content
  end
  if link.target:match("changelog%.ipynb$") then
    link.target = "CHANGELOG.md"
    return link
  end
  link.target = "nbs/" .. link.target:gsub("^%.?/", "")
  return link
end
