-- The project has no public address, so nbdev's links to it would be broken.
-- "source" links are dropped, and the README's links go to the notebooks.
function Link(link)
  if link.target:match("^/?blob/") then
    return {}
  end
  if not quarto.doc.is_format("gfm") or link.target:match("^https?:") then
    return link
  end
  if link.target:match("%.html") then
    return link.content
  end
  link.target = "nbs/" .. link.target:gsub("^%.?/", "")
  return link
end
